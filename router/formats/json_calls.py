"""A call written as {"name": ..., "arguments": ...}."""

from collections.abc import Iterator
from typing import Any

from paceline.router.formats.call_syntax import (
    ANY_OBJECT,
    CallPiece,
    CallReader,
    json_or,
    lark_json,
    lark_literal,
)

_ARGUMENTS = ("arguments", "parameters")
_KEYS = ("name", "type", "id", *_ARGUMENTS)
_CLOSERS = {"{": "}", "[": "]"}


def json_call_rules(rule: str, heads: list[str], schema: dict[str, Any] | None) -> list[str]:
    """`heads` are the ways to write all before the arguments. No schema allows any object."""
    head = " | ".join(map(lark_literal, heads))
    return [f'{rule}: ({head}) {rule}_of "}}"', f"{rule}_of: {lark_json(schema or ANY_OBJECT)}"]


class JsonCalls(CallReader):
    """Objects with a name and arguments, in either order, alone or in a list."""

    def __init__(self, spelled_marker: str = "") -> None:
        self._strayed = False
        self._preludes, self._prelude = (spelled_marker + "[", "["), ""
        self._closers: list[str] = []  # of the open brackets, the call's own first
        self._in_string = self._escaped = False
        self._start_call()

    @property
    def in_call(self) -> bool:
        return self._named

    @property
    def strayed(self) -> bool:
        return self._strayed

    def _start_call(self) -> None:
        self._key: str | None = None
        self._value = self._arguments = ""  # not yet given out
        self._named = self._has_arguments = False

    def push(self, text: str) -> Iterator[CallPiece]:
        for character in text:
            if self._closers:
                yield from self._read(character)
            elif character == "{":
                self._closers.append("}")
            elif not (self.strayed or character.isspace()):
                self._prelude += character
                self._strayed = not any(each.startswith(self._prelude) for each in self._preludes)
        yield from self._give_arguments()

    def close(self) -> Iterator[CallPiece]:
        quote = "\\" * self._escaped + '"' * self._in_string
        return self.push(quote + "".join(reversed(self._closers)))

    def _read(self, character: str) -> Iterator[CallPiece]:
        nested = len(self._closers) > 1
        if not (nested or self._in_string) and character in ":,}":
            yield from self._end_value(character)
            return
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character in _CLOSERS:
            self._closers.append(_CLOSERS[character])
        elif nested and character in "}]":
            self._closers.pop()
        else:
            self._in_string = character == '"'
        if self._key in _ARGUMENTS and (nested or len(self._closers) > 1):
            self._arguments += character
        else:
            self._value += character

    def _end_value(self, separator: str) -> Iterator[CallPiece]:
        value, self._value = json_or(self._value, None), ""
        if separator == ":":
            self._key = str(value)
            self._strayed |= self._key not in _KEYS
            return
        if self._key == "name" and value and isinstance(value, str) and not self._named:
            self._named = True
            yield CallPiece(name=value)
        elif self._key in _ARGUMENTS and isinstance(value, str):
            self._arguments += value  # the model wrote its JSON as a string
        self._key = None
        if separator == "}":
            self._strayed |= not self._named
            self._arguments = self._arguments or ("" if self._has_arguments else "{}")
            yield from self._give_arguments()
            self._closers.clear()
            self._start_call()

    def _give_arguments(self) -> Iterator[CallPiece]:
        if self._named and self._arguments:
            yield CallPiece(arguments=self._arguments)
            self._arguments, self._has_arguments = "", True
