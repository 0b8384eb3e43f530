"""A call as a head with its name and then JSON, between marker tokens of its own."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from paceline.router.formats.call_syntax import CallPiece, CallReader
from paceline.router.formats.syntaxes.json_arguments import JsonArguments

SEPARATOR = "\0"  # stands for that token in a head
_LONGEST_HEAD = 200


class CallMarkers(NamedTuple):
    """Their spellings."""

    begin: str
    separator: str
    end: str


class NamedJsonCalls(CallReader):
    """`head` matches all before the arguments, as soon as that is whole. Its group is the name."""

    def __init__(self, markers: CallMarkers, head: re.Pattern[str]) -> None:
        self._markers, self._pattern = markers, head
        self._head: str | None = None  # of a call that has begun, and has no name yet
        self._arguments: JsonArguments | None = None
        self._talked = False

    @property
    def in_call(self) -> bool:
        return self._arguments is not None and not self._arguments.ended

    @property
    def strayed(self) -> bool:
        return self._talked or len(self._head or "") > _LONGEST_HEAD

    def push(self, text: str) -> Iterator[CallPiece]:
        if self._head is not None:
            self._head += text
            if not (found := self._pattern.match(self._head)):
                return
            text, self._head, self._arguments = self._head[found.end() :], None, JsonArguments()
            yield CallPiece(name=found[1])
        if self._arguments is None:
            self._talked |= bool(text.strip())
        elif arguments := self._arguments.push(text):
            yield CallPiece(arguments=arguments)

    def mark(self, spelling: str) -> Iterator[CallPiece]:
        if self._arguments and self._arguments.in_string and spelling != self._markers.end:
            yield from self.push(spelling)
        elif spelling != self._markers.separator:
            yield from self.close()
            self._head = "" if spelling == self._markers.begin else None
        elif self._head is not None:
            yield from self.push(SEPARATOR)

    def close(self) -> Iterator[CallPiece]:
        if self._head is not None:
            yield from self.push(SEPARATOR)  # a call with no arguments may lack it
        arguments, self._arguments = self._arguments, None
        if arguments and (rest := arguments.close()):
            yield CallPiece(arguments=rest)
