"""Hy3: GLM's calls with <tool_sep> after the name, all between <tool_calls> and its closer."""

import re
from typing import Any

from paceline.router.formats.call_syntax import CallReader, lark_literal
from paceline.router.formats.chat_format import AddedTokens
from paceline.router.formats.efforts import nearest_effort
from paceline.router.formats.marked import MarkedFormat
from paceline.router.formats.syntaxes.pairs import NEWLINE, PairCalls, PairMarkers
from paceline.router.formats.tool_set import ToolSet

_SUFFIXED = re.compile(r"<tool_sep(:\w+)>")
_OTHER_MARKERS = ("<tool_calls>", "</tool_calls>", "<tool_sep>")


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

    def _around_calls(self) -> tuple[str, str, str]:
        opener, closer = self._token(self._markers.call), self._token(self._markers.end_call)
        each = f"{opener} call {closer} {NEWLINE}"
        return f"{NEWLINE} {each}", each, self._token(self.call_closer)


def _suffix(added: AddedTokens, template: str) -> str:
    suffixes = (found[1] for each in added if (found := _SUFFIXED.fullmatch(each)))
    return next((each for each in suffixes if each in template), "")


def _spelled(markers: tuple[str, ...], suffix: str) -> tuple[str, ...]:
    return tuple(f"{each[:-1]}{suffix}>" for each in markers)
