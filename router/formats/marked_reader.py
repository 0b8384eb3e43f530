"""Reads a reply in which marker tokens surround a thinking block and the tool calls."""

import hashlib
from collections.abc import Callable

from paceline.proto.control_pb2 import Markers
from paceline.proto.wire_pb2 import THINKING_AHEAD, THINKING_CLOSED, THINKING_OPEN
from paceline.router.core.request import Request
from paceline.router.formats.call_syntax import CallReader
from paceline.router.formats.chat_format import ChatFormat, ReplyReader
from paceline.router.formats.events import Call, Reasoning
from paceline.router.formats.tool_set import ToolSet


class MarkedReader(ReplyReader):
    """Without tools on offer, a call's markers are text."""

    def __init__(
        self,
        chat_format: ChatFormat,
        request: Request,
        tools: ToolSet | None,
        call_reader: Callable[[ToolSet], CallReader],
    ) -> None:
        super().__init__()
        self._think = chat_format.thinking or Markers()
        self._call = chat_format.tool_call or Markers()
        self._request, self._tools, self._new_call_reader = request, tools, call_reader
        self._thinking = request.parameters.thinking
        self._call_reader: CallReader | None = None
        self._calls_before = 0  # the open block
        self._unplaced = ""  # may yet turn out to be a call, or else is content
        self._skips_newlines = False

    def is_marker(self, token: int) -> bool:
        if self._thinking == THINKING_OPEN:
            return token == self._think.close
        if self._thinking == THINKING_AHEAD and token == self._think.open:
            return True
        call = self._call
        closes = self._call_reader is not None and call.HasField("close") and token == call.close
        return self._tools is not None and (token == call.open or closes)

    def mark(self, token: int) -> None:
        self.flush()
        if self._thinking == THINKING_OPEN:
            self._thinking = THINKING_CLOSED
        elif self._thinking == THINKING_AHEAD and token == self._think.open:
            self._thinking = THINKING_OPEN
        elif token == self._call.open:
            self._open_call()
        self._skips_newlines = not self._request.parameters.grammar or self.calls > 0

    def count(self) -> None:
        self.reasoning_tokens += self._thinking == THINKING_OPEN

    def write(self, text: str) -> None:
        if self._call_reader:
            self._read_call(self._call_reader, text)
            return
        if self._skips_newlines:
            text = text.lstrip("\n")
            self._skips_newlines = not text
        if self._thinking != THINKING_OPEN:
            self._write_content(text)
        elif text:
            self._events.append(Reasoning(text))

    def flush(self) -> None:
        """Ends the open block. If it held no call, its text is content after all."""
        super().write(self._unplaced)
        self._unplaced, self._call_reader = "", None

    def _write_content(self, text: str) -> None:
        super().write(text)

    def _open_call(self) -> None:
        assert self._tools
        self._call_reader, self._calls_before = self._new_call_reader(self._tools), self.calls

    def _read_call(self, reader: CallReader, text: str) -> None:
        for name, arguments in reader.push(text):
            self.calls += bool(name)
            if self.calls == 1 or not (self._tools and self._tools.single):
                identifier = self._call_id() if name else ""
                self._events.append(Call(arguments, self.calls - 1, name, identifier))
        self._unplaced = self._unplaced + text if self.calls == self._calls_before else ""

    def _call_id(self) -> str:
        """Like the tokens, it follows from the request and its seed."""
        origin = f"{self._request.options.seed} {len(self._request.prompt)} {self.calls}"
        return f"call_{hashlib.sha256(origin.encode()).hexdigest()[:24]}"
