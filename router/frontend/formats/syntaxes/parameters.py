"""Handles parameters between tags. A string goes bare, so only the schema tells it from JSON."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.formats.call_syntax import (
    json_or,
    json_string,
    lark_json,
    lark_literal,
    lark_token,
)
from paceline.router.frontend.formats.schemas.keywords import Schema
from paceline.router.frontend.formats.syntaxes.loose_json import PYTHON_WORDS, mended
from paceline.router.frontend.formats.tool_set import ToolSet

_BRACKETS = {"{": "object", "[": "array", "(": "array"}
_NULLS = ("null", "None")
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}
_UNIONS = ("anyOf", "oneOf", "allOf")
_NOT_FOR_BARE_TEXT = {"pattern", "format", "not", "if", "oneOf", "allOf"}
_NOT_FOR_TAGS = {*_UNIONS, "not", "if", "enum", "const", "minProperties", "maxProperties"}
_NOT_FOR_TAGS |= {"patternProperties", "dependentRequired", "dependentSchemas"}
_MOST_SCHEMAS = 256  # that are looked at for one parameter, as references may run in a circle
_NOT_JSON = object()


@dataclass(frozen=True)
class Parameter:
    """Under a grammar a string is bare too, unless it is strict and only JSON can enforce it."""

    schema: Schema
    tool: Schema  # what its references point into
    required: bool = False
    strict: bool = False

    def rules(self, rule: str, end: str | int) -> list[str]:
        """Writes Lark that defines `rule`: the value and its `end`, which is text or a token."""
        closer = lark_literal(end + "\n") if isinstance(end, str) else lark_token(end)
        if not self.is_bare:
            shared = {k: v for k, v in self.tool.items() if k in ("$defs", "definitions")}
            schema = {"x-guidance": self.tool["x-guidance"], **shared, **self.schema}
            return [f"{rule}: {rule}_json {closer}", f"{rule}_json: {lark_json(schema)}"]
        options = ["/(?s:.)*/"]
        if self._is_only_text:
            options = [pattern for each in self._alternatives for pattern in _text_patterns(each)]
        text = " | ".join(options)
        if isinstance(end, int):
            return [f"{rule}: {rule.upper()} {closer}", f"{rule.upper()}: {text}"]
        within = end.replace("\n", r"\n").replace("/", r"\/")
        return [f"{rule}[suffix={closer}]: ({text}) & ~/(?s:.*){within}(?s:.*)/"]

    def as_json(self, text: str) -> str:
        """Text that could be a string stays one, unless it spells another type that is allowed."""
        spelled = PYTHON_WORDS.get(text.strip(), text.strip())
        value = json_or(spelled, _NOT_JSON)
        if value is _NOT_JSON and _BRACKETS.get(spelled[:1]) in self._types:
            value = json_or(spelled := mended(spelled), _NOT_JSON)
        is_listed = any(text in _values_of(each) for each in self._alternatives)
        fits = _TYPES.get(type(value)) in self._types - {"string"}
        fits |= type(value) is int and "number" in self._types
        if value is not _NOT_JSON and not is_listed and (fits or "string" not in self._types):
            return spelled
        return json_string(text)

    def must_be_text(self, start: str) -> bool:
        """Tells whether `as_json` makes a string of any text that starts so."""
        if self._types == {"string"}:
            return True
        word = start.strip()
        if any(literal.startswith(word) for literal in (*PYTHON_WORDS, *PYTHON_WORDS.values())):
            return False
        kinds = {"number", "integer"} if word[0] in "-0123456789" else {_BRACKETS.get(word[0])}
        if "string" in self._types:
            return not kinds & self._types
        return kinds == {None} and word[0] != '"'

    @property
    def may_be_text(self) -> bool:
        return "string" in self._types or not all(map(_types_of, self._alternatives))

    @cached_property
    def _schemas(self) -> list[Schema]:
        """Lists its own schema, and those that its references and unions lead to."""
        found = [self.schema]
        for each in found:
            unions = (each[key] for key in _UNIONS if isinstance(each.get(key), list))
            members = [_target(each, self.tool), *(one for union in unions for one in union)]
            room = _MOST_SCHEMAS - len(found)
            found += [member for member in members if isinstance(member, dict)][:room]
        return found

    @cached_property
    def _alternatives(self) -> list[Schema]:
        return [each for each in self._schemas if _types_of(each) or not _leads_on(each)]

    @cached_property
    def _types(self) -> set[str]:
        return {name for each in self._alternatives for name in _types_of(each)}

    @cached_property
    def _is_only_text(self) -> bool:
        """Tells whether it can only be a string or null."""
        return all(map(_types_of, self._alternatives)) and self._types - {"null"} == {"string"}

    @cached_property
    def is_bare(self) -> bool:
        if not self.strict:
            return self.may_be_text
        for each in self._schemas:
            narrows = _types_of(each) or each.keys() & {"minLength", "maxLength"}
            if each.keys() & _NOT_FOR_BARE_TEXT or bool(narrows) == _leads_on(each):
                return False
        return self._is_only_text and len(self._schemas) < _MOST_SCHEMAS


UNTYPED = Parameter({}, {})
_ANY_TEXT = Parameter({"type": "string"}, {})


def parameter_rules(
    rule: str,
    tools: ToolSet,
    name: str,
    head: Callable[[str], str],
    any_head: str,
    end: str | int,
    gap: str = "",
) -> tuple[str, list[str]]:
    """Writes Lark for a call's parameters, and the rules that it refers to.

    `head` gives all before the value of a key, `any_head` of any key, and `gap` follows each `end`.
    """
    if name not in tools.enforced:
        return f"({any_head} {rule}_any {gap})*", _ANY_TEXT.rules(f"{rule}_any", end)
    _check_enforceable(tools, name)
    rules, parts = [], []
    for index, (key, parameter) in enumerate(parameters_of(tools, name).items()):
        rules += parameter.rules(value := f"{rule}_{index}", end)
        parts.append(f"({head(key)} {value} {gap}){'' if parameter.required else '?'}")
    return " ".join(parts), rules


def parameters_of(tools: ToolSet, name: str) -> dict[str, Parameter]:
    tool = tools.enforced.get(name) or tools.callable.get(name, {})
    own, strict = _own(tool), name in tools.strict
    properties, required = own.get("properties"), own.get("required")
    required = [key for key in required if type(key) is str] if isinstance(required, list) else []
    schemas = dict(properties) if isinstance(properties, dict) else {}
    schemas |= {key: own.get("additionalProperties") for key in required if key not in schemas}
    return {
        key: Parameter(schema if isinstance(schema, dict) else {}, tool, key in required, strict)
        for key, schema in schemas.items()
        if schema is not False
    }


def takes_nothing(tools: ToolSet, name: str) -> bool:
    """Only for such a tool is a call that stops after its name sure to lack nothing."""
    return name in tools.callable and not parameters_of(tools, name)


def _check_enforceable(tools: ToolSet, name: str) -> None:
    """A tag's grammar knows its own parameter alone."""
    tool = tools.enforced[name]
    causes = sorted((tool.keys() | _own(tool).keys()) & _NOT_FOR_TAGS)
    keys = parameters_of(tools, name)
    causes += [f"properties.{key}" for key in keys if not re.fullmatch("[^>\n]{1,128}", key)]
    if causes and name in tools.strict:
        raise InvalidRequest(
            f"tools.{name}.parameters.{causes[0]:.80} cannot be enforced in this model's XML "
            "calls; remove it, or make the tool not strict",
            "tools",
        )


def _own(tool: Schema) -> Schema:
    """Pydantic writes a recursive model as a reference to its definition."""
    target = _target(tool, tool)
    return target if isinstance(target, dict) else tool


def _target(schema: Schema, tool: Schema) -> Any:
    reference, found = schema.get("$ref"), tool
    if not isinstance(reference, str):
        return None
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        found = found.get(step, {}) if isinstance(found, dict) else {}
    return found


def _leads_on(schema: Schema) -> bool:
    return any(key in schema for key in ("$ref", *_UNIONS))


def _values_of(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _types_of(schema: Schema) -> set[str]:
    declared = schema.get("type", [])
    names = set(map(str, declared if isinstance(declared, list) else [declared]))
    listed = {_TYPES[type(value)] for value in _values_of(schema)}
    return (listed & names or listed) if listed else names


def _text_patterns(schema: Schema) -> Iterator[str]:
    types = _types_of(schema)
    if "null" in types:
        yield from map(lark_literal, _NULLS)
    if "string" in types:
        least, most = (schema.get(bound) for bound in ("minLength", "maxLength"))
        lengths = f"{least if type(least) is int else 0},{most if type(most) is int else ''}"
        listed = " | ".join(lark_literal(each) for each in _values_of(schema) if type(each) is str)
        yield f"/(?s:.){{{lengths}}}/" + (f" & ({listed})" if listed else "")
