"""Gemma 4: call:NAME{key:<|"|>text<|"|>,other:1} between two markers, and a thought channel."""

from paceline.router.frontend.formats.call_syntax import CallReader, lark_literal
from paceline.router.frontend.formats.chat_format import AddedTokens, Message, with_call_ids
from paceline.router.frontend.formats.marked import CallLayout, MarkedFormat
from paceline.router.frontend.formats.syntaxes.gemma import CALL, QUOTE, GemmaCalls, GemmaGrammar
from paceline.router.frontend.formats.tool_set import ToolSet


class GemmaFormat(MarkedFormat):
    """A turn goes on past its calls' results, so the model stops by opening the first of them."""

    call_parsers = ("gemma4",)
    reasoning_parsers = ("gemma4",)
    call_openers = ("<|tool_call>",)
    call_closer = "<tool_call|>"
    think_markers = ("<|channel>", "<channel|>")
    thinking_label = "thought\n"
    inner_markers = (QUOTE,)
    enders = ("<turn|>", "<|tool_response>")

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls._has_tokens(added) and QUOTE in template

    def template_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """The template finds a result's tool by its id, and some revisions fail if they cannot."""
        renamed = with_call_ids(messages, "{}:{}".format)
        return [{"name": "unknown"} | each if each["role"] == "tool" else each for each in renamed]

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return GemmaCalls(tools)

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        schema = tools.enforced.get(name)
        grammar = GemmaGrammar(rule, self._token(QUOTE), schema, name in tools.strict)
        return [f"{rule}: {lark_literal(CALL + name)} {grammar.start}", *grammar.rules]

    def _call_layout(self) -> CallLayout:
        first = f"call {self._token(self.call_closer)}"
        return CallLayout(first, f"{self._marker} {first}")
