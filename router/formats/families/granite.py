"""Granite 3: one marker that nothing closes, then [{"name": ..., "arguments": ...}, ...]."""

import json
from typing import Any

from paceline.proto.control_pb2 import Markers
from paceline.router.core.request import Request
from paceline.router.formats.chat_format import AddedTokens, ReplyReader
from paceline.router.formats.marked import MarkedFormat
from paceline.router.formats.marked_reader import MarkedReader
from paceline.router.formats.tool_set import ToolSet

# Granite 3.1 starts its calls with this text more often than with its marker token.
_SPELLED_MARKER = "<tool_call>"


class GraniteFormat(MarkedFormat):
    """A reply's calls are one JSON list."""

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        opens = any(opener in added for opener in cls.call_openers)
        return opens and cls.call_closer not in added and "tools" in template

    def show_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        """A template that knows no calls expects them in the content, as the model wrote them."""
        if "tool_calls" not in self._template:
            calls = [each["function"] for each in message.pop("tool_calls")]
            message["content"] += self._opener + json.dumps(calls, ensure_ascii=False)
        return message

    def reader(self, request: Request, tools: ToolSet | None) -> ReplyReader:
        kind = _SpelledMarkerReader if tools else MarkedReader
        return kind(self, request, tools, self._call_reader)

    def _around_calls(self, markers: Markers) -> tuple[str, str, str]:
        return '"[" call', '", " call', '"]"'


class _SpelledMarkerReader(MarkedReader):
    """Holds back the start of the content while it may be the marker, spelled out."""

    _may_be_marker = True

    def _write_content(self, text: str) -> None:
        if not self._may_be_marker:
            super()._write_content(text)
            return
        self._unplaced += text
        start = self._unplaced.lstrip()
        if start.startswith(_SPELLED_MARKER):
            self._unplaced = _SPELLED_MARKER
            self._open_call()
            self.write(start.removeprefix(_SPELLED_MARKER))
        elif not _SPELLED_MARKER.startswith(start):
            self._may_be_marker = False
            self.flush()

    def _open_call(self) -> None:
        self._may_be_marker = False
        super()._open_call()
