"""A call as a head with its name and then JSON, between marker tokens of its own."""

import re
from typing import NamedTuple

from paceline.router.formats.call_syntax import NAME_LETTER, CallReader, CallWriter, read_name
from paceline.router.formats.cursor import Cursor, Reading, Unreadable
from paceline.router.formats.syntaxes.json_arguments import read_lone_arguments
from paceline.router.formats.syntaxes.parameters import takes_nothing
from paceline.router.formats.tool_set import ToolSet

_LONGEST_HEAD = 200


class CallMarkers(NamedTuple):
    """Their spellings."""

    begin: str
    separator: str
    end: str


class NamedJsonCalls(CallReader):
    """`head` matches the word before the separator, and its group is the name.

    If that word is "function" and another follows the separator, the other is the name.
    """

    def __init__(self, markers: CallMarkers, head: re.Pattern[str], tools: ToolSet) -> None:
        self._markers, self._head, self._tools = markers, head, tools
        self.start = markers.begin

    def read(self, text: Cursor, call: CallWriter) -> Reading[None]:
        begin, separator, end = self._markers
        yield from text.spaces()
        is_begun = yield from text.take_atom(begin)
        yield from text.spaces()
        if not (head := self._head.fullmatch((yield from text.run(NAME_LETTER, _LONGEST_HEAD)))):
            raise Unreadable
        name = head[1]
        yield from text.spaces()
        is_separated = yield from text.take_atom(separator)
        if is_separated and name == "function":
            name = (yield from read_name(text)) or name
            yield from text.take_atom(separator)
        if not ((is_begun and is_separated) or name in self._tools.callable):
            raise Unreadable
        yield from text.spaces()
        first = yield from text.peek()
        if len(first) != 1 and first != end and not takes_nothing(self._tools, name):
            raise Unreadable
        call.begin(name)
        yield from read_lone_arguments(text, call, end)
