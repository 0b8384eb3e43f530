"""gpt-oss's Harmony: a reply is several messages, each with a header that names its channel.

Fits earlier turns and tools to what gpt-oss's template can show.
"""

import json
from collections.abc import Iterator, Sequence, Set
from typing import Any

from paceline.proto.control_pb2 import Markers
from paceline.proto.wire_pb2 import (
    THINKING_OPEN,
    THINKING_UNSPECIFIED,
    SamplingParameters,
    Thinking,
)
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.formats.call_syntax import (
    ANY_OBJECT,
    lark_json,
    lark_literal,
    lark_token,
)
from paceline.router.frontend.formats.chat_format import (
    AddedTokens,
    ChatFormat,
    Message,
    ReplyReader,
    SpelledOpener,
    calls_answered,
)
from paceline.router.frontend.formats.efforts import nearest_effort
from paceline.router.frontend.formats.escaping import PromptEncoder
from paceline.router.frontend.formats.families.harmony_reader import HarmonyReader, HarmonyTokens
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.request import Request


def one_call_each(messages: list[Message]) -> Iterator[Message]:
    """The template shows only a message's first call, and names a result after the latest call."""
    results = {place: at for at, place in calls_answered(messages).items()}
    moved = set(results.values())
    for at, message in enumerate(messages):
        calls, reasoning = message.get("tool_calls", []), message.get("reasoning")
        if not calls and at not in moved:
            yield message | {"thinking": reasoning} if reasoning else message
        for index, call in enumerate(calls):
            part = {"role": message["role"], "content": "", "tool_calls": [call]}
            # Beside a call it shows either as analysis, and refuses to have both.
            thinking = "\n\n".join(filter(None, (reasoning, message["content"])))
            yield part | {"thinking": thinking} if thinking and index == 0 else part
            if (at, index) in results:
                yield messages[results[at, index]]


def shown_tool(tool: Message) -> Message:
    """The template joins these to strings: a description, and the default of a choice."""
    function = {"description": "", **tool["function"]}
    properties = function.get("parameters", {}).get("properties")
    if isinstance(properties, dict):
        shown = {key: _with_text_default(schema) for key, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": shown}
    return tool | {"function": function}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(default := schema.get("default", ""), str):
        return schema | {"default": json.dumps(default, ensure_ascii=False)}
    return schema


_SPELLINGS = [f"<|{name}|>" for name in HarmonyTokens._fields]
_EFFORTS = ("low", "medium", "high")
_ASSISTANT = "<|start|>assistant"
_ANALYSIS = "<|channel|>analysis<|message|>"
_FINAL = f"{_ASSISTANT}<|channel|>final<|message|>"


class HarmonyFormat(ChatFormat):
    """Under a grammar or a budget, the prompt opens an analysis message as the thinking block.

    One more message follows it: the answer, or a call.
    """

    call_parsers = ("openai",)
    reasoning_parsers = ("openai_gptoss",)
    marks_calls = False
    enders = ("<|return|>", "<|call|>")

    def __init__(self, added: AddedTokens, template: str) -> None:
        tokens = self._tokens = HarmonyTokens(*(added[each] for each in _SPELLINGS))
        # No one token opens the block, so the ranks are never told that it lies ahead.
        self.thinking = Markers(open=tokens.end, close=tokens.end)
        self.tool_call = Markers(open=tokens.start, close=tokens.call)
        self.takes_tools = "tools" in template

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return all(each in added for each in _SPELLINGS) and "<|channel|>" in template

    def template_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """It always reasons, and its template would show any word as the effort."""
        asked = given.get("reasoning_effort", "medium")
        effort = nearest_effort(asked if given.get("enable_thinking", True) else "none", _EFFORTS)
        if given.get("builtin_tools"):
            raise InvalidRequest("builtin_tools are not supported; offer them as functions")
        tools = given["tools"] and list(map(shown_tool, given["tools"]))
        return given | {"tools": tools, "reasoning_effort": effort}

    def template_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        return list(one_call_each(messages))

    def calls_as_text(self, calls: list[dict[str, Any]]) -> str:
        return json.dumps(calls, ensure_ascii=False)

    def lead_in(self, prompt: str) -> str:
        if prompt.endswith(("<|end|>", *self.enders)):
            return _ASSISTANT + _ANALYSIS
        return _ANALYSIS if prompt.endswith(_ASSISTANT) else ""

    def thinking_after(self, prompt: Sequence[int], special_ids: Set[int]) -> Thinking.ValueType:
        return THINKING_UNSPECIFIED  # without rules the ranks need not know; see `fit_rules`

    def fit_rules(
        self,
        parameters: SamplingParameters,
        prompt: Sequence[int],
        tools: ToolSet | None,
        encoder: PromptEncoder,
    ) -> None:
        options = parameters.options
        has_budget = options.HasField("thinking_token_budget")
        if options.require_tool_call:
            raise InvalidRequest("require_tool_call needs a chat with tools for this model")
        if not (parameters.grammar or has_budget):
            return
        analysis = encoder.encode(_ANALYSIS)
        if list(prompt[-len(analysis) :]) != analysis:
            self._check_without_analysis(parameters, prompt)
            return
        if options.grammar_from_first_token:
            raise InvalidRequest("grammar_from_first_token: this model's reply starts by reasoning")
        parameters.thinking = THINKING_OPEN
        del parameters.newline_ids[:]
        del parameters.call_openers[
            :
        ]  # any header may address a tool, so each is under the grammar
        if tools is None:
            parameters.answer_head.extend(encoder.encode(_FINAL))
        elif not parameters.grammar:  # or it could go on in a second analysis message
            parameters.grammar, parameters.grammar_has_calls = self.call_grammar(tools, None), True

    def spelled_openers(self, tools: ToolSet) -> list[SpelledOpener]:
        return []

    def call_grammar(self, tools: ToolSet, answer: dict[str, Any] | None) -> str:
        start, channel, constrain, message = map(lark_token, self._tokens[:4])
        rules, options = [], []
        for index, name in enumerate(tools.callable):
            to = lark_literal(f" to=functions.{name}")
            header = f'({to} {channel} "commentary" | {channel} "commentary" {to})'
            options.append(f'{header} (" " {constrain}? "json")? {message} call{index}')
            rules.append(f"call{index}: {lark_json(tools.enforced.get(name, ANY_OBJECT))}")
        if not tools.required:
            options.append(f'{channel} "final" {message} answer')
            rules.append(f"answer: {'/(?s:.*)/' if answer is None else lark_json(answer)}")
        return "\n".join([f'start: {start} "assistant" ({" | ".join(options)})', *rules])

    def reader(self, request: Request, tools: ToolSet | None) -> ReplyReader:
        return HarmonyReader(self._tokens, request, tools)

    def _check_without_analysis(
        self, parameters: SamplingParameters, prompt: Sequence[int]
    ) -> None:
        """A structured output then holds from the first token, as it must in a continued answer."""
        if parameters.grammar_has_calls:
            raise InvalidRequest(
                "this model's calls cannot be enforced within a message that is continued", "tools"
            )
        has_budget = parameters.options.HasField("thinking_token_budget")
        if has_budget and not self._tokens.end_within_message(prompt):
            raise InvalidRequest(
                f"thinking_token_budget needs a chat, or a prompt that ends with {_ANALYSIS}"
            )
