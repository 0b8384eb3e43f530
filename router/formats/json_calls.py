"""A call written as {"name": ..., "arguments": ...}."""

from collections.abc import Iterator
from typing import Any

from paceline.router.formats.call_syntax import CallPiece, json_or, lark_json, lark_literal


def json_call_rules(index: int, name: str, schema: dict[str, Any]) -> list[str]:
    head = lark_literal(f'{{"name": "{name}", "arguments": ')
    return [f'call{index}: {head} of{index} "}}"', f"of{index}: {lark_json(schema)}"]


class JsonCalls:
    """Objects with a name and arguments, in either order, alone or in a list."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False
        self._start_call()

    def _start_call(self) -> None:
        self._key: str | None = None
        self._value = self._arguments = ""  # not yet given out
        self._named = self._has_arguments = False

    def push(self, text: str) -> Iterator[CallPiece]:
        for character in text:
            if self._depth:
                yield from self._read(character)
            elif character == "{":
                self._depth = 1
        yield from self._give_arguments()

    def _read(self, character: str) -> Iterator[CallPiece]:
        outermost, nested = self._depth == 1 and not self._in_string, self._depth > 1
        if outermost and character in ":,}":
            yield from self._end_value(character)
            return
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self._depth += (character in "{[") - (nested and character in "}]")
        if self._key in ("arguments", "parameters") and (nested or self._depth > 1):
            self._arguments += character
        else:
            self._value += character

    def _end_value(self, separator: str) -> Iterator[CallPiece]:
        value, self._value = json_or(self._value, None), ""
        if separator == ":":
            self._key = str(value)
            return
        if self._key == "name" and value and isinstance(value, str) and not self._named:
            self._named = True
            yield CallPiece(name=value)
        elif self._key in ("arguments", "parameters") and isinstance(value, str):
            self._arguments += value  # the model wrote its JSON as a string
        self._key = None
        if separator == "}":
            self._arguments = self._arguments or ("" if self._has_arguments else "{}")
            yield from self._give_arguments()
            self._depth = 0
            self._start_call()

    def _give_arguments(self) -> Iterator[CallPiece]:
        if self._named and self._arguments:
            yield CallPiece(arguments=self._arguments)
            self._arguments, self._has_arguments = "", True
