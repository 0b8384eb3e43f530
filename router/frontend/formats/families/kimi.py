"""Kimi-K2: each call is its id, such as functions.NAME:0, and JSON, in a section with markers."""

import re
from collections.abc import Sequence
from typing import Any

from paceline.router.frontend.formats.call_syntax import (
    ANY_OBJECT,
    NAME_PATTERN,
    CallReader,
    lark_json,
    lark_literal,
)
from paceline.router.frontend.formats.chat_format import AddedTokens, Message, with_call_ids
from paceline.router.frontend.formats.efforts import switch_thinking
from paceline.router.frontend.formats.marked import CallLayout, MarkedFormat
from paceline.router.frontend.formats.marked_reader import Quirks
from paceline.router.frontend.formats.syntaxes.json_calls import CallMarkers, NamedJsonCalls
from paceline.router.frontend.formats.tool_set import ToolSet

_MARKERS = CallMarkers("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>")
_HEAD = re.compile(rf"(?:functions\.)?({NAME_PATTERN}?)(?::[0-9]+)?")


class KimiFormat(MarkedFormat):
    """Only its id names a call's tool. The number in it counts the whole conversation's calls."""

    call_parsers = ("kimi_k2",)
    call_openers = ("<|tool_calls_section_begin|>",)
    call_closer = "<|tool_calls_section_end|>"
    inner_markers = _MARKERS
    enders = ("<|im_end|>",)

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls._has_tokens(added) and _MARKERS.separator in template

    def template_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return switch_thinking(given, self._template)

    def template_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """Gives calls the model's own ids in place of the client's, as it copies what it sees."""
        return with_call_ids(messages, _call_id)

    def _quirks(self, prompt: Sequence[int]) -> Quirks:
        def call_id(name: str, index: int) -> str:
            return _call_id(name, prompt.count(self._added[_MARKERS.begin]) + index)

        return super()._quirks(prompt)._replace(call_id=call_id)

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return NamedJsonCalls(_MARKERS, _HEAD, tools)

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        begin, separator, end = map(self._token, _MARKERS)
        # One terminal, since a name may itself hold a colon and digits.
        return [
            f"{rule}: {begin} {rule.upper()} {separator} {rule}_of {end}",
            f"{rule.upper()}: {lark_literal(f'functions.{name}:')} /[0-9]{{1,5}}/",
            f"{rule}_of: {lark_json(tools.enforced.get(name, ANY_OBJECT))}",
        ]

    def _call_layout(self) -> CallLayout:
        return CallLayout("call", "call", self._token(self.call_closer))


def _call_id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"
