"""The formats of GLM-4.5 to 4.7 and of Hy3, whose calls are pairs of keys and values.

GLM writes NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value> between two markers. Hy3 adds
<tool_sep> after the name, and puts all its calls between <tool_calls> and its closer.
"""

import re
from collections.abc import Sequence
from typing import Any

from paceline.router.frontend.formats.call_syntax import CallReader, lark_literal
from paceline.router.frontend.formats.chat_format import AddedTokens
from paceline.router.frontend.formats.efforts import nearest_effort
from paceline.router.frontend.formats.marked import CallLayout, MarkedFormat
from paceline.router.frontend.formats.marked_reader import Quirks
from paceline.router.frontend.formats.syntaxes.pairs import NEWLINE, PairCalls, PairMarkers
from paceline.router.frontend.formats.tool_set import ToolSet

_MARKERS = PairMarkers()
_ASSISTANT = "<|assistant|>"
_SUFFIXED = re.compile(r"<tool_sep(:\w+)>")
_OTHER_MARKERS = ("<tool_calls>", "</tool_calls>", "<tool_sep>")


class GlmFormat(MarkedFormat):
    """Before 4.7, a newline goes before every part of a reply, even the first."""

    call_parsers: tuple[str, ...] = ("glm45", "glm47")
    inner_markers = (_MARKERS.key, _MARKERS.end_key, _MARKERS.value, _MARKERS.end_value)
    enders = ("<|user|>", "<|observation|>")

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls._has_tokens(added) and _MARKERS.key in template

    def lead_in(self, prompt: str) -> str:
        has_newlines = r"\n<think>" in self._template
        return "\n" if has_newlines and prompt.endswith((_ASSISTANT, "</think>")) else ""

    def _quirks(self, prompt: Sequence[int]) -> Quirks:
        starts_part = prompt[-1] in map(self._added.get, (_ASSISTANT, "</think>"))
        return super()._quirks(prompt)._replace(leading_newlines=starts_part)

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return PairCalls(_MARKERS, tools)

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        pairs, rules = _MARKERS.pair_rules(rule, name, tools, self._added)
        return [f"{rule}: {lark_literal(name)} {NEWLINE} {pairs}", *rules]

    def _call_layout(self) -> CallLayout:
        first = f"call {self._token(self.call_closer)}"
        return CallLayout(first, f"{NEWLINE} {self._marker} {first}")


class HyFormat(MarkedFormat):
    """The preview's markers are plain. The release's have a suffix, as in <think:opensource>."""

    call_parsers = ("hy_v3",)

    def __init__(self, added: AddedTokens, template: str) -> None:
        suffix = _suffix(added, template)
        opener, self.call_closer, self._separator = _spelled(_OTHER_MARKERS, suffix)
        self._markers = PairMarkers(*_spelled(PairMarkers(), suffix))
        self.call_openers, self.inner_markers = (opener,), (*self._markers, self._separator)
        self.think_markers = _spelled(self.think_markers, suffix)
        super().__init__(added, template)

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        needed = _spelled((*_OTHER_MARKERS, *PairMarkers()), _suffix(added, template))
        return all(each in added for each in needed) and "<tool_sep" in template

    def template_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The effort is its only switch."""
        usual = "high" if given.get("enable_thinking") else "none"
        asked = given.get("reasoning_effort", usual)
        effort = nearest_effort("none" if asked == "no_think" else asked, ("none", "low", "high"))
        thinks = effort != "none" and given.get("enable_thinking", True)
        return given | {"reasoning_effort": effort if thinks else "no_think"}

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return PairCalls(self._markers, tools)

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        pairs, rules = self._markers.pair_rules(rule, name, tools, self._added)
        head = f"{lark_literal(name)} {self._token(self._separator)}"
        return [f"{rule}: {head} {NEWLINE} {pairs}", *rules]

    def _call_layout(self) -> CallLayout:
        opener, closer = self._token(self._markers.call), self._token(self._markers.end_call)
        each = f"{opener} call {closer} {NEWLINE}"
        return CallLayout(f"{NEWLINE} {each}", each, self._token(self.call_closer))


def _suffix(added: AddedTokens, template: str) -> str:
    suffixes = (found[1] for each in added if (found := _SUFFIXED.fullmatch(each)))
    return next((each for each in suffixes if each in template), "")


def _spelled(markers: tuple[str, ...], suffix: str) -> tuple[str, ...]:
    return tuple(f"{each[:-1]}{suffix}>" for each in markers)
