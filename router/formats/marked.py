"""What most families share: <think> around reasoning, and marker tokens around tool calls."""

from collections.abc import Sequence, Set
from typing import Any

from paceline.proto.control_pb2 import Markers
from paceline.proto.wire_pb2 import THINKING_AHEAD, THINKING_CLOSED, THINKING_OPEN, Thinking
from paceline.router.core.errors import InvalidRequest
from paceline.router.core.request import Request
from paceline.router.formats.call_syntax import JSON_STYLE, CallReader, lark_json
from paceline.router.formats.chat_format import AddedTokens, ChatFormat, ReplyReader
from paceline.router.formats.json_calls import JsonCalls, json_call_rules
from paceline.router.formats.marked_reader import MarkedReader
from paceline.router.formats.tool_set import ToolSet


class MarkedFormat(ChatFormat):
    """Each call is a JSON object between two markers, unless a family says otherwise."""

    call_openers = ("<tool_call>", "<|tool_call|>")  # the first that the vocabulary has
    call_closer = "</tool_call>"

    def __init__(self, added: AddedTokens, template: str) -> None:
        self._template = template
        self._opener = next((each for each in self.call_openers if each in added), "")
        if "<think>" in added and "</think>" in added:
            self.thinking = Markers(open=added["<think>"], close=added["</think>"])
        if self._opener:
            self.tool_call = Markers(open=added[self._opener], close=added.get(self.call_closer))
            self.takes_tools = "tools" in template

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return True

    def show_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" not in self._template:
            raise InvalidRequest("this model's template cannot show tool_calls", "tool_calls")
        return message

    def thinking_after(self, prompt: Sequence[int], special_ids: Set[int]) -> Thinking.ValueType:
        """Only the last turn counts, and any special token starts one."""
        if self.thinking is None:
            return THINKING_CLOSED
        states = {self.thinking.open: THINKING_OPEN, self.thinking.close: THINKING_CLOSED}
        for token in reversed(prompt):
            if token in states:
                return states[token]
            if token in special_ids:
                break
        return THINKING_AHEAD

    def call_grammar(self, tools: ToolSet, answer: dict[str, Any] | None) -> str:
        assert self.tool_call
        rules = []
        for index, (name, schema) in enumerate(tools.callable.items()):
            rules += self._call_rules(index, name, schema)
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(tools.callable))))
        first, more, last = self._around_calls(self.tool_call)
        rules.append(f"calls: {first} {'' if tools.single else f'({more})*'} {last}")
        if answer is None:
            return "\n".join(["start: calls", *rules])
        start = f"start: answer | <[{self.tool_call.open}]> calls"
        answer = {"x-guidance": JSON_STYLE, **answer}
        return "\n".join([start, f"answer: {lark_json(answer)}", *rules])

    def reader(self, request: Request, tools: ToolSet | None) -> ReplyReader:
        return MarkedReader(self, request, tools, self._call_reader)

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return JsonCalls()

    def _call_rules(self, index: int, name: str, schema: dict[str, Any]) -> list[str]:
        """Lark that defines `call{index}`: one call to this tool."""
        return json_call_rules(index, name, schema)

    def _around_calls(self, markers: Markers) -> tuple[str, str, str]:
        """Lark for the first `call`, for each further one, and for what follows the last."""
        first = f'"\\n" call "\\n" <[{markers.close}]>'
        return first, f'"\\n" <[{markers.open}]> {first}', ""
