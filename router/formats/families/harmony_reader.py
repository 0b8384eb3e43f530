"""Reads Harmony's messages into reasoning, text and calls."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from paceline.proto.wire_pb2 import THINKING_OPEN
from paceline.router.core.request import Request
from paceline.router.formats.call_syntax import NAME_PATTERN, CallPiece
from paceline.router.formats.calling_reader import CallingReader
from paceline.router.formats.events import Reasoning, Text
from paceline.router.formats.syntaxes.json_arguments import JsonArguments
from paceline.router.formats.tool_set import ToolSet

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


class HarmonyReader(CallingReader):
    """A message to a function is a call, on any channel. Other analysis is reasoning."""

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
        self._call: JsonArguments | None = None
        self._kinds_written: set[type] = set()
        self._separator = ""  # from an earlier message of the same kind

    def is_marker(self, token: int) -> bool:
        return token in self._markers

    def mark(self, token: int, spelling: str) -> None:
        tokens = self._tokens
        self._markers.update(tokens)
        if token in (tokens.start, tokens.end, tokens.call):
            self.flush(whole=True)
            self._header_is_marked = token == tokens.start
        elif token == tokens.message and self.in_header:
            self._start_message()
        elif token == tokens.channel or self.in_header:
            if not self.in_header:  # the model left out the end of its message
                self.flush(whole=True)
            self._header, self._header_is_marked = self._header + spelling, True

    def count(self, token: int) -> None:
        self.reasoning_tokens += self._kind is Reasoning and not (self.in_header or self._call)

    def write(self, text: str) -> None:
        if self.in_header:
            self._header += text
        elif self._call:
            self._add_calls([CallPiece(arguments=self._call.push(text))])
        elif text:
            self._events.append(self._kind(self._separator + text))
            self._kinds_written.add(self._kind)
            self._separator = ""

    def flush(self, whole: bool) -> None:
        """Ends the message. An answer that the model wrote with no header at all is text."""
        if self._call and whole:
            self._add_calls([CallPiece(arguments=self._call.close())])
        elif self._call:
            self.left_call_open = not self._call.ended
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
            self._call = JsonArguments()
            self._add_calls([CallPiece(name=recipient[2])])
