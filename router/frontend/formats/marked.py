"""What most families share: <think> around reasoning, and marker tokens around tool calls."""

import json
from collections.abc import Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple

from paceline.proto.control_pb2 import Markers
from paceline.proto.wire_pb2 import THINKING_AHEAD, THINKING_CLOSED, THINKING_OPEN, Thinking
from paceline.router.frontend.formats.call_syntax import CallReader, lark_json, lark_token
from paceline.router.frontend.formats.chat_format import (
    AddedTokens,
    ChatFormat,
    ReplyReader,
    SpelledOpener,
)
from paceline.router.frontend.formats.marked_reader import (
    CallTokens,
    MarkedReader,
    Quirks,
    Unmarked,
)
from paceline.router.frontend.formats.syntaxes.json_calls import JsonCalls, json_call_rules
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.request import Request


class CallLayout(NamedTuple):
    """Lark for what a reply has after its opening marker. The rule `call` is any one call."""

    first: str  # the first call
    more: str = ""  # each further one, if there may be any
    last: str = ""  # what follows them all


class MarkedFormat(ChatFormat):
    """Qwen's format, and the base of most others. Each call is JSON between two markers.

    A family sets the markers below, says in `matches` which checkpoints are its own, and overrides
    what differs: `_call_reader` parses a call, `_call_rules` is the grammar of one, and
    `_call_layout` is the grammar between them.
    """

    call_openers: Sequence[str] = ("<tool_call>", "<|tool_call|>")  # the first that it has
    call_closer = "</tool_call>"
    think_markers: tuple[str, ...] = ("<think>", "</think>")
    thinking_label = ""  # text at the start of the thinking block that is no part of it
    inner_markers: Sequence[str] = ()  # tokens that divide a call
    unmarked: Unmarked | None = None

    def __init__(self, added: AddedTokens, template: str) -> None:
        self._added, self._template = added, template
        self._opener = next((each for each in self.call_openers if each in added), "")
        opener, closer = self.think_markers
        if opener in added and closer in added:
            self.thinking = Markers(open=added[opener], close=added[closer])
        if self._opener:
            self.tool_call = Markers(open=added[self._opener], close=added.get(self.call_closer))
            self.takes_tools = "tools" in template

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return True

    @classmethod
    def _has_tokens(cls, added: AddedTokens) -> bool:
        needed = (cls.call_openers[0], cls.call_closer, *cls.inner_markers)
        return all(each in added for each in needed)

    def calls_as_text(self, calls: list[dict[str, Any]]) -> str:
        return json.dumps(calls, ensure_ascii=False)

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

    def spelled_openers(self, tools: ToolSet) -> list[SpelledOpener]:
        return []

    def call_grammar(self, tools: ToolSet, answer: dict[str, Any] | None) -> str:
        names = {f"call{index}": name for index, name in enumerate(tools.callable)}
        rules = [
            line for rule, name in names.items() for line in self._call_rules(rule, name, tools)
        ]
        first, more, last = self._call_layout()
        more = f"({more})*" if more and not tools.single else ""
        rules += [f"call: {' | '.join(names)}", f"calls: {first} {more} {last}"]
        starts = [f"{self._marker} calls"]
        if answer is not None:
            starts.append("answer")
            rules.append(f"answer: {lark_json(answer)}")
        elif tools.required and self.marks_calls:
            starts = ["calls"]
        elif self.unmarked:
            starts.append(self._unmarked_calls(tools))
        return "\n".join([f"start: {' | '.join(starts)}", *rules])

    def reader(self, request: Request, tools: ToolSet | None) -> ReplyReader:
        calls = self._call_reader(tools) if tools else None
        return MarkedReader(self, request, tools, calls, self._quirks(request.prompt))

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return JsonCalls()

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        """Writes the Lark that defines `rule` as one call to this tool."""
        heads = [f'{{"name": "{name}", "arguments": ']
        return json_call_rules(rule, heads, tools.enforced.get(name))

    def _call_layout(self) -> CallLayout:
        """Writes the Lark that goes before, between and after a reply's calls."""
        assert self.tool_call
        first = f'"\\n" call "\\n" <[{self.tool_call.close}]>'
        return CallLayout(first, f'"\\n" {self._marker} {first}')

    def _unmarked_calls(self, tools: ToolSet) -> str:
        """Writes Lark for calls that start with a spelled opener, if the format has `unmarked`."""
        return "calls"

    def _quirks(self, prompt: Sequence[int]) -> Quirks:
        return Quirks(self.unmarked, self._call_markers, self.thinking_label)

    @cached_property
    def _call_markers(self) -> CallTokens:
        own = (self._opener, self.call_closer, *self.inner_markers)
        others = frozenset(token for each, token in self._added.items() if each.startswith("<"))
        spellings = {self._added[each]: each for each in own if each in self._added}
        return CallTokens(self._opener, self.call_closer, spellings, others)

    def _token(self, spelling: str) -> str:
        """Writes an added token in Lark."""
        return lark_token(self._added[spelling])

    @property
    def _marker(self) -> str:
        """This is the token that opens calls, in Lark."""
        assert self.tool_call
        return lark_token(self.tool_call.open)
