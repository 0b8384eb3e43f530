"""Granite 3: one marker that nothing closes, then [{"name": ..., "arguments": ...}, ...]."""

import json
import re
from typing import Any

from paceline.router.frontend.formats.call_syntax import CallReader, lark_literal
from paceline.router.frontend.formats.chat_format import AddedTokens, SpelledOpener
from paceline.router.frontend.formats.marked import CallLayout, MarkedFormat
from paceline.router.frontend.formats.marked_reader import Unmarked
from paceline.router.frontend.formats.syntaxes.json_calls import JsonCalls
from paceline.router.frontend.formats.tool_set import ToolSet

# Granite 3.1 starts its calls with this text, though its template speaks of the marker token.
_SPELLED_MARKER = "<tool_call>"
_TOOLS_ROLE = "<|start_of_role|>tools<|end_of_role|>"  # 3.0 and 3.3 have another


class GraniteFormat(MarkedFormat):
    """A reply's calls are one JSON list."""

    call_parsers = ("granite",)
    unmarked = Unmarked(re.compile(r"[\s<\[{]"), leading=True, spelled_marker=_SPELLED_MARKER)

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        opens = any(opener in added for opener in cls.call_openers)
        return opens and cls.call_closer not in added and "tools" in template

    def calls_as_text(self, calls: list[dict[str, Any]]) -> str:
        """Spells them as the model did. Shown the token, Granite 3.1 writes no marker next time."""
        marker = _SPELLED_MARKER if _TOOLS_ROLE in self._template else self._opener
        return marker + json.dumps(calls, ensure_ascii=False)

    def spelled_openers(self, tools: ToolSet) -> list[SpelledOpener]:
        # Without its ">", which may share a token with what follows.
        texts = [_SPELLED_MARKER[:-1], *(f'[{{"name": "{name}' for name in tools.callable)]
        return [SpelledOpener(text, leading=True) for text in texts]

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return JsonCalls(_SPELLED_MARKER)

    def _call_layout(self) -> CallLayout:
        return CallLayout('"[" call', '", " call', '"]"')

    def _unmarked_calls(self, tools: ToolSet) -> str:
        return f"{lark_literal(_SPELLED_MARKER)}? calls"
