"""DeepSeek-V3, R1 and V3.1: each call is a name and JSON, in a section that markers enclose."""

import json
import re
from collections.abc import Sequence, Set
from typing import Any

from paceline.proto.wire_pb2 import Thinking
from paceline.router.frontend.formats.call_syntax import (
    ANY_OBJECT,
    NAME_PATTERN,
    CallReader,
    lark_json,
    lark_literal,
)
from paceline.router.frontend.formats.chat_format import AddedTokens, Message
from paceline.router.frontend.formats.efforts import switch_thinking
from paceline.router.frontend.formats.marked import CallLayout, MarkedFormat
from paceline.router.frontend.formats.syntaxes.json_calls import CallMarkers, NamedJsonCalls
from paceline.router.frontend.formats.tool_set import ToolSet


def _marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_MARKERS = CallMarkers(*map(_marker, ("tool call begin", "tool sep", "tool call end")))
# The model's turn follows these, which some of the vocabularies do not mark as special.
_BEFORE_A_TURN = tuple(map(_marker, ("Assistant", "tool output end", "tool outputs end")))
_FENCE, _END_FENCE = "\n```json\n", "\n```"
_HEAD = re.compile(f"({NAME_PATTERN})")


class DeepSeekFormat(MarkedFormat):
    """V3.1 writes NAME, a separator and JSON.

    Earlier models write "function", the separator, NAME and fenced JSON.
    """

    call_parsers = ("deepseek_v3", "deepseek_v31")
    call_openers = (_marker("tool calls begin"),)
    call_closer = _marker("tool calls end")
    inner_markers = _MARKERS

    def __init__(self, added: AddedTokens, template: str) -> None:
        super().__init__(added, template)
        self._fenced = _FENCE.strip() in template
        self._shows_tools = bool(re.search(r"\b(in|if) tools\b", template))
        self.takes_tools = True

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls._has_tokens(added) and _MARKERS.separator in template

    def template_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return switch_thinking(given, self._template)

    def template_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """The published templates take arguments only as text, and leave out the tools."""
        if "tojson" not in self._template:
            messages = list(map(_with_text_arguments, messages))
        if tools and not self._shows_tools:
            # The templates gather all system messages at the start, in order.
            messages = [*messages, {"role": "system", "content": self._describe(tools)}]
        return messages

    def calls_as_text(self, calls: list[dict[str, Any]]) -> str:
        return self._section([(call["name"], _dumps(call["arguments"])) for call in calls])

    def thinking_after(self, prompt: Sequence[int], special_ids: Set[int]) -> Thinking.ValueType:
        starts = {self._added[each] for each in _BEFORE_A_TURN if each in self._added}
        return super().thinking_after(prompt, special_ids | starts)

    def _describe(self, tools: list[Message]) -> str:
        parts = ["## Tools\nThese tools are available:"]
        for tool in (each["function"] for each in tools):
            parts.append(f"### {tool['name']}\nDescription: {tool.get('description', '')}")
            parts.append(f"Parameters: {_dumps(tool.get('parameters', {}))}")
        example = self._section([("tool_name", '{"parameter": "value"}')])
        parts.append(f"To use a tool, write exactly this form:\n{example}")
        parts.append(
            "Give the name of a tool above, and JSON that fits its parameters. "
            "Several calls go one after another inside the outer markers."
        )
        return "\n\n".join(parts)

    def _section(self, calls: list[tuple[str, str]]) -> str:
        begin, separator, end = _MARKERS
        if self._fenced:
            bodies = [
                f"function{separator}{name}{_FENCE}{text}{_END_FENCE}" for name, text in calls
            ]
        else:
            bodies = [name + separator + text for name, text in calls]
        written = ("\n" if self._fenced else "").join(begin + body + end for body in bodies)
        return self._opener + written + self.call_closer

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return NamedJsonCalls(_MARKERS, _HEAD, tools)

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        begin, separator, end = map(self._token, _MARKERS)
        body = f"{lark_literal(name)} {separator} {rule}_of"
        if self._fenced:
            head, tail = lark_literal(name + _FENCE), lark_literal(_END_FENCE)
            body = f'"function" {separator} {head} {rule}_of {tail}'
        arguments = lark_json(tools.enforced.get(name, ANY_OBJECT))
        return [f"{rule}: {begin} {body} {end}", f"{rule}_of: {arguments}"]

    def _call_layout(self) -> CallLayout:
        return CallLayout(
            "call", '"\\n" call' if self._fenced else "call", self._token(self.call_closer)
        )


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_text_arguments(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
