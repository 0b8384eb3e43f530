"""MiniMax-M2: <invoke name="NAME"><parameter name="KEY">..., all between one pair of markers."""

import re
from collections.abc import Sequence
from typing import Any

from paceline.router.frontend.formats.call_syntax import CallReader
from paceline.router.frontend.formats.chat_format import AddedTokens
from paceline.router.frontend.formats.efforts import switch_thinking
from paceline.router.frontend.formats.marked import CallLayout, MarkedFormat
from paceline.router.frontend.formats.marked_reader import Quirks, Unmarked
from paceline.router.frontend.formats.syntaxes.xml import XmlCalls, XmlSyntax
from paceline.router.frontend.formats.tool_set import ToolSet

_SYNTAX = XmlSyntax("invoke", " name=", quote='"')


class MiniMaxFormat(MarkedFormat):
    """The prompt always opens the thinking block."""

    call_parsers = ("minimax_m2",)
    call_openers = ("<minimax:tool_call>",)
    call_closer = "</minimax:tool_call>"
    enders = ("[e~[",)

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls._has_tokens(added) and _SYNTAX.opener in template

    def template_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return switch_thinking(given, self._template)

    def _quirks(self, prompt: Sequence[int]) -> Quirks:
        """A call that lacks its markers is read, though no grammar allows one."""
        return super()._quirks(prompt)._replace(unmarked=Unmarked(re.compile("<"), leading=False))

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return XmlCalls(_SYNTAX, tools)

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        return _SYNTAX.call_rules(rule, name, tools)

    def _call_layout(self) -> CallLayout:
        return CallLayout('"\\n" call "\\n"', 'call "\\n"', self._token(self.call_closer))
