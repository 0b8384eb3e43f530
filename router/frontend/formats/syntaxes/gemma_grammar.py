"""A tool's schema as Lark for Gemma's notation.

Invariant: for a strict tool, a schema with any keyword that is not handled here is written as JSON.
"""

import re
from typing import Any

from paceline.router.frontend.formats.call_syntax import ONE_LINE, lark_json, lark_literal

Schema = dict[str, Any]

_BARE_KEY = r'[^\s:,{}\[\]"]{1,128}'
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_SHARED = ("x-guidance", "$defs")
_HANDLED = {"type", "minLength", "maxLength", "items", "minItems", "maxItems"}
_HANDLED |= {"properties", "required", "additionalProperties"}
_FOR_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_FOR_JSON_TEXT = {"pattern", "format"}


class GemmaGrammar:
    """`start` is a tool's arguments, given the `rules`. No schema allows any object."""

    def __init__(self, prefix: str, quote: str, schema: Schema | None, strict: bool) -> None:
        self.rules: list[str] = []
        self._prefix, self._quote, self._strict = prefix, quote, strict
        self._tool = schema or {"x-guidance": ONE_LINE, "type": "object"}
        self._names: dict[str, str] = {}  # of the rules, by what they say or are a reference to
        self._to_define: list[tuple[str, Schema]] = []
        self.start = self._value({k: v for k, v in self._tool.items() if k not in _SHARED})
        while self._to_define:
            name, target = self._to_define.pop()
            self.rules.append(f"{name}: {self._value(target)}")

    def _rule(self, body: str) -> str:
        if body not in self._names:
            self.rules.append(f"{self._new_name(body)}: {body}")
        return self._names[body]

    def _reference(self, key: str, target: Schema) -> str:
        """Defined later, as it may refer to itself."""
        if key not in self._names:
            self._to_define.append((self._new_name(key), target))
        return self._names[key]

    def _new_name(self, key: str) -> str:
        return self._names.setdefault(key, f"{self._prefix}_{len(self._names)}")

    def _value(self, schema: Any) -> str:
        if schema is False:
            return self._json({"allOf": [False]})
        if schema in ({}, True):
            return self._reference("anything", {"type": list(_TYPES)})
        keys = schema.keys() - (() if self._strict else _FOR_JSON_TEXT)
        if keys == {"$ref"}:
            name = schema["$ref"].rpartition("/")[2]
            return self._reference(schema["$ref"], self._tool["$defs"][name])
        declared = schema.get("type", _TYPES)
        types = [declared] if isinstance(declared, str) else declared
        listed = [schema["const"]] if "const" in schema else schema.get("enum", [])
        are_words = "string" in types and all(isinstance(each, str) for each in listed)
        if keys == {"anyOf"}:
            options = [self._value(each) for each in schema["anyOf"] if each is not False]
        elif keys - {"type"} in ({"enum"}, {"const"}) and are_words:
            options = [self._quoted(lark_literal(each) if each else "") for each in listed]
        elif keys <= _HANDLED | _FOR_NUMBERS and _can_be_met(schema):
            options = [self._of_type(each, schema) for each in types]
        else:
            options = []
        return self._rule(" | ".join(options)) if options else self._json(schema)

    def _of_type(self, kind: str, schema: Schema) -> str:
        if kind == "string":
            return self._quoted(f"/(?s:.){_bounds(schema, 'Length')}/")
        if kind == "array":
            return self._array(schema)
        if kind == "object":
            return self._object(schema)
        return self._json({"type": kind, **{k: schema[k] for k in schema if k in _FOR_NUMBERS}})

    def _array(self, schema: Schema) -> str:
        if schema.get("items") is False or schema.get("maxItems") == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", {}))
        more = "" if schema.get("maxItems") == 1 else f'("," {item}){_bounds(schema, "Items", 1)}'
        return f'"[" ({item} {more}){"" if schema.get("minItems") else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        """If it declares keys, only those, and in the order in which the template shows them."""
        others, required = schema.get("additionalProperties", {}), schema.get("required", [])
        declared = dict.fromkeys(required, others) | schema.get("properties", {})
        if not declared and others is not False:
            pair = f'/{_BARE_KEY}/ ":" {self._value(others)}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # From the last key back: what may follow a pair, and what may come first.
        later, first = "", '""'
        for key in sorted(declared, key=str.lower, reverse=True):
            if declared[key] is False:
                continue
            name = lark_literal(key)
            name = name if re.fullmatch(_BARE_KEY, key) else self._quoted(name)
            pair = f'{name} ":" {self._value(declared[key])}'
            is_owed = key in required
            first = self._rule(f"{pair} {later}" + ("" if is_owed else f" | {first}"))
            later = self._rule(f'("," {pair}){"" if is_owed else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _quoted(self, text: str) -> str:
        return f"{self._quote} {text} {self._quote}"

    def _json(self, schema: Schema) -> str:
        needed = _SHARED if "$ref" in str(schema) else _SHARED[:1]
        shared = {key: self._tool[key] for key in needed if key in self._tool}
        return self._rule(lark_json(shared | schema))


def _bounds(schema: Schema, noun: str, less: int = 0) -> str:
    least, most = schema.get(f"min{noun}", 0), schema.get(f"max{noun}")
    return f"{{{max(least - less, 0)},{'' if most is None else most - less}}}"


def _can_be_met(schema: Schema) -> bool:
    """If it plainly cannot, llguidance knows what to make of it."""
    others, declared = schema.get("additionalProperties"), schema.get("properties", {})
    owed = [declared.get(key, others) for key in schema.get("required", [])]
    owed += [schema.get("items")] * bool(schema.get("minItems"))
    ranges = [(schema.get(f"min{n}", 0), schema.get(f"max{n}")) for n in ("Length", "Items")]
    return False not in owed and all(most is None or least <= most for least, most in ranges)
