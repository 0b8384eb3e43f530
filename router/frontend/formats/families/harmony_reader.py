"""Reads Harmony's messages into reasoning, text and calls."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paceline.proto.wire_pb2 import THINKING_OPEN
from paceline.router.frontend.formats.call_reader import CallBlock, CallingReader
from paceline.router.frontend.formats.call_syntax import (
    NAME_PATTERN,
    CallReader,
    CallWriter,
    Cursor,
    Reading,
    Unreadable,
)
from paceline.router.frontend.formats.chat_format import Reasoning, Text
from paceline.router.frontend.formats.syntaxes.json_calls import read_lone_arguments
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.request import Request

_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(rf"\bto=(functions\.)?({NAME_PATTERN})")


class HarmonyTokens(NamedTuple):
    """Each is spelled as its name between <| and |>."""

    start: int
    channel: int
    constrain: int
    message: int
    end: int
    call: int

    def end_within_message(self, tokens: Sequence[int]) -> bool:
        return next((each for each in reversed(tokens) if each in self), None) == self.message


class _Addressed(CallReader):
    """The body of a message to a function, which holds one call."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self, text: Cursor, call: CallWriter) -> Reading[None]:
        if text.position:
            raise Unreadable
        call.begin(self._name)
        yield from read_lone_arguments(text, call)


class HarmonyReader(CallingReader):
    """A message to a function is a call, and on the analysis channel a draft of one."""

    def __init__(self, tokens: HarmonyTokens, request: Request, tools: ToolSet | None) -> None:
        super().__init__(request, tools)
        self._tokens = tokens
        self.in_header = not tokens.end_within_message(request.prompt)
        self._header, self._header_is_marked = "", False
        thinks = request.parameters.thinking == THINKING_OPEN
        self._kind: type[Text | Reasoning] = Reasoning if thinks else Text
        self._markers = set(tokens)
        if thinks:  # as on the ranks, or a call could start where no grammar holds it
            self._markers = {tokens.end, *[tokens.start] * request.parameters.grammar_has_calls}
        self._call: CallBlock | None = None
        self._kinds_written: set[type] = set()
        self._separator = ""  # from an earlier message of the same kind

    def is_marker(self, token: int) -> bool:
        return token in self._markers

    def mark(self, token: int, spelling: str) -> None:
        tokens = self._tokens
        self._markers.update(tokens)
        if self._call and self._call.text.in_string:
            self._read_call(self._call, [spelling])
        elif token in (tokens.start, tokens.end, tokens.call):
            self._end_message(whole=True)
            self._header_is_marked = token == tokens.start
        elif token == tokens.message and self.in_header:
            self._start_message()
        elif token == tokens.channel or self.in_header:
            if not self.in_header:  # the model left out the end of its message
                self._end_message(whole=True)
            self._header, self._header_is_marked = self._header + spelling, True

    def count(self, token: int) -> None:
        self.reasoning_tokens += self._kind is Reasoning and not (self.in_header or self._call)

    def write(self, text: str) -> None:
        if self.in_header:
            self._header += text
        elif self._call:
            self._read_call(self._call, text)
        elif text:
            self._drop_drafts()
            self._events.append(self._kind(self._separator + text))
            self._kinds_written.add(self._kind)
            self._separator = ""

    def flush(self, whole: bool) -> None:
        self._end_message(whole)
        self._settle_drafts(whole)

    def _read_call(self, call: CallBlock, atoms: Iterable[str]) -> None:
        call.push(atoms)
        if self._kind is Text:
            self._add_output(call.take())

    def _end_message(self, whole: bool) -> None:
        """An answer that the model wrote with no header at all is text."""
        if call := self._call:
            call.end(whole=whole)
            if self._kind is Text:
                self._add_output(call.take())
            else:
                self._hold_draft(call, self._separator + call.text.since(0), self.reasoning_tokens)
        elif self._header.strip() and not (self._header_is_marked or "to=" in self._header[:4]):
            self._events.append(Text(self._header))
        self._end_arguments()
        self.in_header, self._header, self._call = True, "", None

    def _start_message(self) -> None:
        channel, recipient = _CHANNEL.search(self._header), _RECIPIENT.search(self._header)
        self.in_header, self._header = False, ""
        self._kind = Reasoning if channel and channel[1] == "analysis" else Text
        self._separator = "\n" if self._kind in self._kinds_written else ""
        if self._tools and recipient and (recipient[1] or recipient[2] in self._tools.callable):
            self._drop_drafts()
            self._call = CallBlock(_Addressed(recipient[2]), Cursor(closer="<|end|>"))
