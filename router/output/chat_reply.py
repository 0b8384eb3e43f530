"""Sorts a chat's reply into reasoning, content and tool calls, as its text and markers arrive."""

import hashlib
from collections import defaultdict

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import Choice, ToolCall
from paceline.proto.wire_pb2 import THINKING_AHEAD, THINKING_CLOSED, THINKING_OPEN
from paceline.router.core.request import Request
from paceline.router.formats.call_readers import CallReader, JsonCalls, XmlCalls
from paceline.router.formats.offer import CallFormat

# Granite 3.1 starts its calls with this text more often than with its marker token.
_SPELLED_MARKER = "<tool_call>"


class ChatReply:
    def __init__(self, request: Request, model: Model) -> None:
        self.calls = 0
        self.reasoning_tokens = 0
        self._request, self._offer, self._model = request, request.offer, model
        self._thinking = request.parameters.thinking
        self._reader: CallReader | None = None
        self._unplaced = ""  # may yet turn out to be a call, or else is content
        self._may_spell_marker = bool(self._offer and self._offer.format is CallFormat.LIST)
        self._skips_newlines = False
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._pieces: list[ToolCall] = []

    def is_marker(self, token: int) -> bool:
        thinking, call = self._model.thinking, self._model.tool_call
        if self._thinking == THINKING_OPEN:
            return token == thinking.close
        if self._thinking == THINKING_AHEAD and token == thinking.open:
            return True
        closes = self._reader is not None and call.HasField("close") and token == call.close
        return self._offer is not None and (token == call.open or closes)

    def count(self) -> None:
        """Notes a token that is no marker."""
        self.reasoning_tokens += self._thinking == THINKING_OPEN

    def mark(self, token: int) -> None:
        self.flush()
        if self._thinking == THINKING_OPEN:
            self._thinking = THINKING_CLOSED
        elif self._thinking == THINKING_AHEAD and token == self._model.thinking.open:
            self._thinking = THINKING_OPEN
        elif token == self._model.tool_call.open:
            self._open_call()
        self._skips_newlines = not self._request.parameters.grammar or self.calls > 0

    def write(self, text: str) -> None:
        if self._reader:
            self._read_call(self._reader, text)
            return
        if self._skips_newlines:
            text = text.lstrip("\n")
            self._skips_newlines = not text
        if self._thinking == THINKING_OPEN:
            self._texts["reasoning"].append(text)
        elif self._may_spell_marker:
            self._look_for_spelled_marker(text)
        else:
            self._texts["text"].append(text)

    def flush(self) -> None:
        """Ends the open block. If it held no call, its text is content after all."""
        self._texts["text"].append(self._unplaced)
        self._unplaced, self._reader = "", None

    def take(self, choice: Choice) -> None:
        for name, texts in self._texts.items():
            setattr(choice, name, "".join(texts))
        choice.tool_calls.extend(self._pieces)
        self._texts.clear()
        self._pieces.clear()

    def _look_for_spelled_marker(self, text: str) -> None:
        self._unplaced += text
        start = self._unplaced.lstrip()
        if start.startswith(_SPELLED_MARKER):
            self._unplaced = _SPELLED_MARKER
            self._open_call()
            self.write(start.removeprefix(_SPELLED_MARKER))
        elif not _SPELLED_MARKER.startswith(start):
            self._may_spell_marker = False
            self.flush()

    def _open_call(self) -> None:
        assert self._offer
        xml = self._offer.format is CallFormat.XML
        self._reader = XmlCalls(self._offer.callable) if xml else JsonCalls()
        self._calls_before, self._may_spell_marker = self.calls, False

    def _read_call(self, reader: CallReader, text: str) -> None:
        for name, arguments in reader.push(text):
            self.calls += bool(name)
            if self.calls == 1 or not (self._offer and self._offer.single):
                call = ToolCall(index=self.calls - 1, name=name, arguments=arguments)
                call.id = self._call_id() if name else ""
                add_call_piece(self._pieces, call)
        self._unplaced = self._unplaced + text if self.calls == self._calls_before else ""

    def _call_id(self) -> str:
        """Like the tokens, it follows from the request and its seed."""
        origin = f"{self._request.options.seed} {len(self._request.prompt)} {self.calls}"
        return f"call_{hashlib.sha256(origin.encode()).hexdigest()[:24]}"


def add_call_piece(calls: list[ToolCall], piece: ToolCall) -> None:
    """A piece starts a call, or goes on with the last one's arguments."""
    if calls and calls[-1].index == piece.index:
        calls[-1].arguments += piece.arguments
    else:
        calls.append(ToolCall())
        calls[-1].CopyFrom(piece)
