"""Reads tool calls as their text arrives, and gives each one's name and then its arguments."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from paceline.router.core.errors import InvalidRequest
from paceline.router.core.json_input import parse_json
from paceline.router.formats.offer import is_text, parameters_of


class CallPiece(NamedTuple):
    name: str = ""  # a new call starts
    arguments: str = ""  # more of its JSON


class CallReader(Protocol):
    def push(self, text: str) -> Iterator[CallPiece]: ...


def _loads(text: str, fallback: Any) -> Any:
    try:
        return parse_json("", text)
    except InvalidRequest:
        return fallback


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
        value, self._value = _loads(self._value, None), ""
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


class XmlCalls:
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
            self._parameters, self._separator = parameters_of(self._schemas.get(name, {})), "{"
            yield CallPiece(name=name)
        elif self._parameters is not None and opened == "parameter":
            self._key = name
        elif self._parameters is not None and closed == "function":
            self._parameters = None
            yield CallPiece(arguments="{}" if self._separator == "{" else "}")
        self._text = ""

    def _typed(self, text: str) -> Any:
        parameter = (self._parameters or {}).get(self._key or "", {})
        if is_text(parameter):
            return text
        # Qwen's templates print Python's spellings, so the models write them too.
        return _loads(text, {"True": True, "False": False, "None": None}.get(text, text))
