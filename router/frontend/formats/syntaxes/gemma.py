"""Reads Gemma's calls, and writes their grammar.

They are like JSON, but keys go bare, and a token quotes strings, which have no escapes.
"""

import re
from typing import Any

from paceline.router.frontend.formats.call_syntax import (
    LONGEST_NAME,
    ONE_LINE,
    CallReader,
    CallWriter,
    Cursor,
    Reading,
    Unreadable,
    json_or,
    lark_json,
    lark_literal,
    read_name,
)
from paceline.router.frontend.formats.schemas.keywords import Schema
from paceline.router.frontend.formats.syntaxes.json_calls import pass_closers
from paceline.router.frontend.formats.syntaxes.loose_json import QUOTES, LooseJson, Write, as_scalar
from paceline.router.frontend.formats.syntaxes.parameters import (
    UNTYPED,
    parameters_of,
    takes_nothing,
)
from paceline.router.frontend.formats.tool_set import ToolSet

CALL, QUOTE = "call:", '<|"|>'
_KEY = re.compile(r'[^:,{}\[\]"]')
_KEYWORD = re.compile(r'[^=:,{}\[\]"()]')  # in parentheses, as Python has it
_BARE_TEXT = {"}": re.compile(r"[^,{}\[\]]"), ")": re.compile(r"[^,{}\[\]()]")}
_BARE_KEY = r'[^\s:,{}\[\]"]{1,128}'
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_SHARED = ("x-guidance", "$defs")
_HANDLED = {"type", "minLength", "maxLength", "items", "minItems", "maxItems"}
_HANDLED |= {"properties", "required", "additionalProperties"}
_FOR_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_FOR_JSON_TEXT = {"pattern", "format"}


class GemmaCalls(CallReader):
    """Reads a call. Plain JSON is taken too, anywhere in it, and so are parentheses for braces."""

    def __init__(self, tools: ToolSet) -> None:
        self._tools = tools

    def read(self, text: Cursor, call: CallWriter) -> Reading[None]:
        yield from text.spaces()
        is_labelled = yield from text.take(CALL)
        name = yield from read_name(text)
        if not (name and (is_labelled or name in self._tools.callable)):
            raise Unreadable
        yield from text.spaces()
        first = yield from text.peek()
        if first not in ("{", "(", text.closer) and (first or not takes_nothing(self._tools, name)):
            raise Unreadable
        call.begin(name)
        rest = "{}"
        if first in ("{", "("):
            if (yield from text.take("({")):
                text.go_back(text.position - 1)
            rest = yield from _Arguments(text, call.write, self._tools, name).read()
            yield from pass_closers(text, refused=(*QUOTES, QUOTE, "{"))
        call.finish(rest)


class _Arguments(LooseJson):
    """The schema overrules the model's quotes, or their lack, only if it allows no such type."""

    comma = ", "

    def __init__(self, text: Cursor, write: Write, tools: ToolSet, name: str) -> None:
        super().__init__(text, write)
        self._has_grammar = bool(tools.enforced)  # which lets a bare key start with an apostrophe
        self.quotes = (QUOTE, '"') if self._has_grammar else (QUOTE, *QUOTES)
        self._parameters = {} if name in tools.enforced else parameters_of(tools, name)

    def read(self) -> Reading[str]:
        yield from self._container(is_object=True)
        return "".join(self._held)

    def _member(self) -> Reading[None]:
        key = yield from self.read_key()
        parameter = self._parameters.get(key) if len(self._closers) == 1 else None
        first = yield from self._text.peek()
        if parameter and first in self.quotes and not parameter.may_be_text:
            self._write(parameter.as_json(json_or((yield from self._whole_string()), "")))
        elif parameter and first not in (*self.quotes, "{", "[", "("):
            self._write(parameter.as_json((yield from self._bare_text())))
        else:
            yield from self._value()

    def _gap(self) -> Reading[str]:
        yield from self._text.spaces()
        return ""

    def _colon(self) -> Reading[str]:
        yield from self._gap()
        if not (yield from self._text.take_atom(":", "=")):
            raise Unreadable
        yield from self._gap()
        return ": "

    def _bare_key(self) -> Reading[str]:
        is_keyword = self._closers[-1] == ")" or (yield from self._at_keyword())
        letters = _KEYWORD if is_keyword else _KEY
        if key := (yield from self._text.run(letters, LONGEST_NAME)).strip(" \t\r\n"):
            return key
        raise Unreadable

    def _at_keyword(self) -> Reading[bool]:
        """Tells whether a parameter and "=" come next. Any other key may hold that sign."""
        text, names = self._text, self._parameters
        with text.looking_ahead():
            key = yield from text.run(_KEYWORD, LONGEST_NAME)
            if (
                len(self._closers) > 1
                or key.strip() not in names
                or (yield from text.peek()) != "="
            ):
                return False
        return not any(name.startswith(f"{key}=") for name in names)

    def _bare_value(self) -> Reading[str]:
        return UNTYPED.as_json((yield from self._bare_text()))

    def _bare_text(self) -> Reading[str]:
        """A number or a literal ends where a key follows it, even with no comma."""
        text, start = self._text, self._text.position
        is_scalar = yield from self._scalar()
        if key := (yield from self._key_joined_to(text.since(start))):
            text.go_back(text.position - len(key))
        elif not (is_scalar and (yield from self._follows_scalar())):
            yield from text.run(_BARE_TEXT.get(self._closers[-1], _BARE_TEXT["}"]))
        if not (written := text.since(start).strip()) or (yield from text.peek()) == QUOTE:
            raise Unreadable
        return written

    def _key_joined_to(self, word: str) -> Reading[str]:
        """Finds the parameter that ends the word, if a scalar is before it and a colon after."""
        if (yield from self._text.peek()) != ":":
            return ""
        keys = (key for key in self._parameters if word.endswith(key))
        return next((key for key in keys if as_scalar(word.removesuffix(key))), "")

    def _follows_scalar(self) -> Reading[bool]:
        with self._text.looking_ahead():
            return bool((yield from self._text.spaces())) and (yield from self._follows_value())

    def _ends_string(self, quote: str) -> Reading[bool]:
        return self._has_grammar or (yield from super()._ends_string(quote))


class GemmaGrammar:
    """Writes a tool's schema as Lark: `start` is its arguments, given the `rules`.

    With no schema, any object is allowed.

    Invariant: for a strict tool, a schema with any keyword that is not handled here is written as
    JSON.
    """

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
        """Names a rule that is defined later, as it may refer to itself."""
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
        """Allows only the declared keys, if there are any, in the order that the template shows."""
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
        needed = _SHARED if "$ref" in str(schema) else ("x-guidance",)
        shared = {key: self._tool[key] for key in needed if key in self._tool}
        return self._rule(lark_json(shared | schema))


def _bounds(schema: Schema, noun: str, less: int = 0) -> str:
    least, most = schema.get(f"min{noun}", 0), schema.get(f"max{noun}")
    return f"{{{max(least - less, 0)},{'' if most is None else most - less}}}"


def _can_be_met(schema: Schema) -> bool:
    """Returns False for a schema that plainly cannot be met, which is then left to llguidance."""
    others, declared = schema.get("additionalProperties"), schema.get("properties", {})
    owed = [declared.get(key, others) for key in schema.get("required", [])]
    if schema.get("minItems"):
        owed.append(schema.get("items"))
    ranges = [(schema.get(f"min{n}", 0), schema.get(f"max{n}")) for n in ("Length", "Items")]
    return False not in owed and all(most is None or least <= most for least, most in ranges)
