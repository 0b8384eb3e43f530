"""GLM-4.5 to 4.7: NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value> between two markers."""

from collections.abc import Sequence

from paceline.router.formats.call_syntax import CallReader, lark_literal
from paceline.router.formats.chat_format import AddedTokens
from paceline.router.formats.marked import MarkedFormat
from paceline.router.formats.marked_reader import Quirks
from paceline.router.formats.syntaxes.pairs import NEWLINE, PairCalls, PairMarkers
from paceline.router.formats.tool_set import ToolSet

_MARKERS = PairMarkers()
_ASSISTANT = "<|assistant|>"


class GlmFormat(MarkedFormat):
    """Before 4.7, a newline goes before every part of a reply, even the first."""

    call_parsers: tuple[str, ...] = ("glm45", "glm47")
    inner_markers = _MARKERS[2:]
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

    def _around_calls(self) -> tuple[str, str, str]:
        first = f"call {self._token(self.call_closer)}"
        return first, f"{NEWLINE} {self._marker} {first}", ""
