"""Qwen3-Coder and Qwen3.5: <function=NAME><parameter=KEY>... between two markers."""

import json
import re
from collections.abc import Iterator
from typing import Any

from paceline.router.formats.call_syntax import (
    CallPiece,
    CallReader,
    json_or,
    lark_json,
    lark_literal,
)
from paceline.router.formats.chat_format import AddedTokens
from paceline.router.formats.marked import MarkedFormat
from paceline.router.formats.tool_set import ToolSet

_END_OF_PARAMETER = "\n</parameter>\n"


class QwenCoderFormat(MarkedFormat):
    """A call is XML, with a tag for each parameter."""

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls.call_closer in added and "<function=" in template

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return _XmlCalls(tools.callable)

    def _call_rules(self, index: int, name: str, schema: dict[str, Any]) -> list[str]:
        return _xml_call_rules(f"call{index}", name, schema)


class _XmlCalls:
    """A parameter is given out when it is whole, typed by its schema."""

    _TAG = re.compile(r"<(function|parameter)=([^>\n]+)>$|</(function|parameter)>$")
    _LONGEST_TAG = 300

    def __init__(self, schemas: dict[str, dict[str, Any]]) -> None:
        self._schemas = schemas
        self._text = ""
        self._parameters: dict[str, dict[str, Any]] | None = None  # of the open function
        self._key: str | None = None
        self._separator = "{"

    def push(self, text: str) -> Iterator[CallPiece]:
        for part in re.split("(?<=>)", text):
            self._text += part
            if tag := self._TAG.search(self._text, max(len(self._text) - self._LONGEST_TAG, 0)):
                yield from self._read(tag)

    def _read(self, tag: re.Match[str]) -> Iterator[CallPiece]:
        opened, name, closed = tag.groups()
        if self._key is not None:
            if closed != "parameter":
                return  # part of the value
            value = self._typed(self._text[: tag.start()].removeprefix("\n").removesuffix("\n"))
            pair = json.dumps({self._key: value}, ensure_ascii=False)[1:-1]
            yield CallPiece(arguments=self._separator + pair)
            self._key, self._separator = None, ", "
        elif self._parameters is None and opened == "function":
            self._parameters, self._separator = _parameters_of(self._schemas.get(name, {})), "{"
            yield CallPiece(name=name)
        elif self._parameters is not None and opened == "parameter":
            self._key = name
        elif self._parameters is not None and closed == "function":
            self._parameters = None
            yield CallPiece(arguments="{}" if self._separator == "{" else "}")
        self._text = ""

    def _typed(self, text: str) -> Any:
        parameter = (self._parameters or {}).get(self._key or "", {})
        if _is_text(parameter):
            return text
        # Qwen's templates print Python's spellings, so the models write them too.
        return json_or(text, {"True": True, "False": False, "None": None}.get(text, text))


def _xml_call_rules(rule: str, name: str, schema: dict[str, Any]) -> list[str]:
    definitions: dict[str, Any] = {
        key: schema[key] for key in ("$defs", "definitions", "x-guidance") if key in schema
    }
    required = schema.get("required")
    rules, parts, end = [], [], lark_literal(_END_OF_PARAMETER)
    for index, (key, parameter) in enumerate(_parameters_of(schema).items()):
        value = f"{rule}_{index}"
        if not _is_text(parameter):
            rules += [f"{value}: {value}_json {end}"]
            rules += [f"{value}_json: {lark_json({**definitions, **parameter})}"]
        elif isinstance(options := parameter.get("enum"), list):
            rules.append(
                f"{value}: ({' | '.join(lark_literal(str(each)) for each in options)}) {end}"
            )
        else:
            least, most = (parameter.get(bound) for bound in ("minLength", "maxLength"))
            lengths = f"{least if type(least) is int else 0},{most if type(most) is int else ''}"
            rules.append(f"{value}[suffix={end}]: /(?s:.){{{lengths}}}/")
        optional = "" if isinstance(required, list) and key in required else "?"
        head = lark_literal(f"<parameter={key}>\n")
        parts.append(f"({head} {value}){optional}")
    return [f'{rule}: "<function={name}>\\n" {" ".join(parts)} "</function>"', *rules]


def _parameters_of(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each parameter's schema, with a reference to one of the tool's definitions followed."""
    properties, parameters = schema.get("properties"), {}
    for key, own in properties.items() if isinstance(properties, dict) else ():
        own = own if isinstance(own, dict) else {}
        *section, name = str(own.get("$ref")).split("/")
        definitions = schema.get(section[1]) if len(section) == 2 else None
        target = definitions.get(name) if isinstance(definitions, dict) else None
        parameters[key] = target if isinstance(target, dict) else own
    return parameters


def _is_text(parameter: dict[str, Any]) -> bool:
    """In XML a string goes bare, and any other value as JSON."""
    values = parameter.get("enum")
    all_text = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return parameter.get("type") == "string" or all_text
