"""Reads Gemma's calls: like JSON, but keys go bare, and a token quotes strings with no escapes."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from paceline.router.formats.call_syntax import NAME_PATTERN, CallPiece, CallReader
from paceline.router.formats.syntaxes.parameters import OpenCall, Parameter
from paceline.router.formats.tool_set import ToolSet

CALL, QUOTE = "call:", '<|"|>'
_HEAD = re.compile(rf"\s*{CALL}({NAME_PATTERN})?\s*")
_CLOSERS = {"{": "}", "[": "]"}
_UNTYPED = Parameter({}, {})


class GemmaCalls(CallReader):
    """A parameter is given out when it is whole. Plain JSON is read too, anywhere in a call."""

    def __init__(self, tools: ToolSet) -> None:
        self._tools = tools
        self._call: OpenCall | None = None
        self._closers: list[str] = []  # of the open brackets, the call's own first
        self._word = ""  # the head, or a key or a scalar
        self._quote, self._escaped = "", False  # what opened the string that is being read
        self._is_string = False  # the word was one
        self._key: str | None = None  # of the open parameter
        self._nested: list[str] = []  # its JSON so far, if it has brackets

    @property
    def in_call(self) -> bool:
        return self._call is not None

    @property
    def strayed(self) -> bool:
        return not (CALL.startswith(self._word.lstrip()) or _HEAD.fullmatch(self._word))

    def push(self, text: str) -> Iterator[CallPiece]:
        for character in text:
            if self._call is None:
                yield from self._read_head(character)
            elif self._quote:
                self._read_string(character)
            else:
                yield from self._read(self._call, character)

    def mark(self, spelling: str) -> Iterator[CallPiece]:
        if self._call is None or self._quote == '"':
            self._word += spelling
        elif self._quote:
            self._quote = ""
        else:
            self._open_string(spelling)
        yield from ()

    def close(self) -> Iterator[CallPiece]:
        if self._call is None:
            yield from self.push("{")
        self._quote = ""
        yield from self.push("".join(reversed(self._closers)))

    def _read_head(self, character: str) -> Iterator[CallPiece]:
        if character == "{" and (head := _HEAD.fullmatch(self._word)) and head[1]:
            self._call, self._closers, self._word = OpenCall(self._tools, head[1]), ["}"], ""
            yield CallPiece(name=head[1])
        else:
            self._word += character

    def _open_string(self, quote: str) -> None:
        self._quote, self._word, self._is_string = quote, "", True

    def _read_string(self, character: str) -> None:
        if self._quote == character == '"' and not self._escaped:
            self._quote = ""
            with suppress(ValueError):  # a bad escape stays as it was written
                self._word = _whole(json.loads(f'"{self._word}"', strict=False))
        else:
            self._escaped = self._quote == '"' and not self._escaped and character == "\\"
            self._word += character

    def _read(self, call: OpenCall, character: str) -> Iterator[CallPiece]:
        is_outermost = len(self._closers) == 1
        awaits_key = self._key is None if is_outermost else self._awaits_nested_key()
        if character == '"' and not self._word.strip():
            self._open_string(character)
        elif character == ":" and awaits_key:
            key = self._take_word()
            if is_outermost:
                self._key = key
            else:
                self._nested += [json.dumps(key, ensure_ascii=False), ": "]
        elif character in _CLOSERS and not awaits_key:
            self._take_word()
            self._closers.append(_CLOSERS[character])
            self._nested.append(character)
        elif character in ",}]" and is_outermost:
            yield from self._end_parameter(call, is_last=character != ",")
        elif character in ",}]":
            self._end_nested_value(character, awaits_key)
        elif not self._is_string:
            self._word += character

    def _awaits_nested_key(self) -> bool:
        return self._closers[-1] == "}" and self._nested[-1] in ("{", ", ")

    def _end_nested_value(self, separator: str, awaits_key: bool) -> None:
        if self._has_word() and not awaits_key:
            self._nested.append(self._take_json(_UNTYPED))
        self._take_word()
        if self._nested[-1] == ": ":
            self._nested.append("null")
        elif self._nested[-1] == ", ":
            self._nested.pop()
        if separator != ",":
            self._nested.append(self._closers.pop())
        elif self._nested[-1] not in _CLOSERS:
            self._nested.append(", ")

    def _end_parameter(self, call: OpenCall, is_last: bool) -> Iterator[CallPiece]:
        if self._key is not None:
            parameter = _UNTYPED if call.enforced else call.parameter(self._key)
            yield call.add_json(self._key, "".join(self._nested) or self._take_json(parameter))
        self._take_word()
        self._key, self._nested = None, []
        if is_last:
            self._call, self._closers = None, []
            yield call.end()

    def _has_word(self) -> bool:
        return self._is_string or bool(self._word.strip())

    def _take_word(self) -> str:
        word = self._word if self._is_string else self._word.strip()
        self._word, self._is_string, self._escaped = "", False, False
        return word

    def _take_json(self, parameter: Parameter) -> str:
        """The schema overrules the model's quotes only if it allows no such type."""
        if self._is_string and parameter.may_be_text:
            return json.dumps(self._take_word(), ensure_ascii=False)
        return parameter.as_json(self._take_word(), enforced=False)


def _whole(text: str) -> str:
    """With U+FFFD for half a surrogate pair."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
