"""gpt-oss's Harmony: a reply is several messages, each with a header that names its channel."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from paceline.proto.control_pb2 import Markers
from paceline.proto.wire_pb2 import (
    THINKING_OPEN,
    THINKING_UNSPECIFIED,
    SamplingParameters,
    Thinking,
)
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.formats.call_reader import CallBlock, CallingReader
from paceline.router.frontend.formats.call_syntax import (
    ANY_OBJECT,
    NAME_PATTERN,
    CallReader,
    CallWriter,
    Cursor,
    Reading,
    Unreadable,
    lark_json,
    lark_literal,
    lark_token,
)
from paceline.router.frontend.formats.chat_format import (
    AddedTokens,
    CallPlace,
    ChatFormat,
    Message,
    Reasoning,
    ReplyReader,
    SpelledOpener,
    Text,
    calls_answered,
)
from paceline.router.frontend.formats.efforts import nearest_effort
from paceline.router.frontend.formats.escaping import PromptEncoder
from paceline.router.frontend.formats.syntaxes.json_calls import read_lone_arguments
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.request import Request

_EFFORTS = ("low", "medium", "high")
_ASSISTANT = "<|start|>assistant"
_ANALYSIS = "<|channel|>analysis<|message|>"
_FINAL = f"{_ASSISTANT}<|channel|>final<|message|>"
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(rf"\bto=(functions\.)?({NAME_PATTERN})")


class _HarmonyTokens(NamedTuple):
    """The ids of the markers, each of which is spelled as its name between <| and |>."""

    start: int
    channel: int
    constrain: int
    message: int
    end: int
    call: int

    def end_within_message(self, tokens: Sequence[int]) -> bool:
        return next((each for each in reversed(tokens) if each in self), None) == self.message


_SPELLINGS = [f"<|{name}|>" for name in _HarmonyTokens._fields]


class HarmonyFormat(ChatFormat):
    """Under a grammar or a budget, the prompt opens an analysis message as the thinking block.

    One more message follows it: the answer, or a call.
    """

    call_parsers = ("openai",)
    reasoning_parsers = ("openai_gptoss",)
    marks_calls = False
    enders = ("<|return|>", "<|call|>")

    def __init__(self, added: AddedTokens, template: str) -> None:
        tokens = self._tokens = _HarmonyTokens(*(added[each] for each in _SPELLINGS))
        # No one token opens the block, so the ranks are never told that it lies ahead.
        self.thinking = Markers(open=tokens.end, close=tokens.end)
        self.tool_call = Markers(open=tokens.start, close=tokens.call)
        self.takes_tools = "tools" in template

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return all(each in added for each in _SPELLINGS) and "<|channel|>" in template

    def template_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The model always reasons, and its template would show any word as the effort."""
        asked = given.get("reasoning_effort", "medium")
        effort = nearest_effort(asked if given.get("enable_thinking", True) else "none", _EFFORTS)
        if given.get("builtin_tools"):
            raise InvalidRequest("builtin_tools are not supported; offer them as functions")
        tools = given["tools"] and list(map(_shown_tool, given["tools"]))
        return given | {"tools": tools, "reasoning_effort": effort}

    def template_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        return list(_one_call_each(messages))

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
        # Any header may address a tool, so each is under the grammar.
        del parameters.call_openers[:]
        if tools is None:
            parameters.answer_head.extend(encoder.encode(_FINAL))
        elif not parameters.grammar:  # or it could go on in a second analysis message
            parameters.grammar, parameters.grammar_has_calls = self.call_grammar(tools, None), True

    def spelled_openers(self, tools: ToolSet) -> list[SpelledOpener]:
        return []

    def call_grammar(self, tools: ToolSet, answer: dict[str, Any] | None) -> str:
        start, channel, constrain, message, *_ = map(lark_token, self._tokens)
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
        return _HarmonyReader(self._tokens, request, tools)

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


class _HarmonyReader(CallingReader):
    """A message to a function is a call, and on the analysis channel a draft of one."""

    def __init__(self, tokens: _HarmonyTokens, request: Request, tools: ToolSet | None) -> None:
        super().__init__(request, tools)
        self._tokens = tokens
        self.in_header = not tokens.end_within_message(request.prompt)
        self._header, self._header_is_marked = "", False
        thinks = request.parameters.thinking == THINKING_OPEN
        self._kind: type[Text | Reasoning] = Reasoning if thinks else Text
        self._markers = set(tokens)
        if thinks:  # as on the ranks, or a call could start where no grammar holds it
            has_calls = request.parameters.grammar_has_calls
            self._markers = {tokens.end, tokens.start} if has_calls else {tokens.end}
        self._call: CallBlock | None = None
        self._kinds_written: set[type] = set()
        self._separator = ""  # from an earlier message of the same kind

    def is_marker(self, token: int) -> bool:
        return token in self._markers

    def mark(self, token: int, spelling: str) -> None:
        tokens = self._tokens
        self._markers.update(tokens)
        if self._call and self._call.text.in_string:
            self._read_call(self._call, [spelling])
        elif token in (tokens.start, tokens.end, tokens.call):
            self._end_message(whole=True)
            self._header_is_marked = token == tokens.start
        elif token == tokens.message and self.in_header:
            self._start_message()
        elif token == tokens.channel or self.in_header:
            if not self.in_header:  # the model left out the end of its message
                self._end_message(whole=True)
            self._header, self._header_is_marked = self._header + spelling, True

    def count(self, token: int) -> None:
        if self._kind is Reasoning and not (self.in_header or self._call):
            self.reasoning_tokens += 1

    def write(self, text: str) -> None:
        if self.in_header:
            self._header += text
        elif self._call:
            self._read_call(self._call, text)
        elif text:
            self._drop_drafts()
            self._events.append(self._kind(self._separator + text))
            self._kinds_written.add(self._kind)
            self._separator = ""

    def flush(self, whole: bool) -> None:
        self._end_message(whole)
        self._settle_drafts(whole)

    def _read_call(self, call: CallBlock, atoms: Iterable[str]) -> None:
        call.push(atoms)
        if self._kind is Text:
            self._add_output(call.take())

    def _end_message(self, whole: bool) -> None:
        """An answer that the model wrote with no header at all is text."""
        if call := self._call:
            call.end(whole=whole)
            if self._kind is Text:
                self._add_output(call.take())
            else:
                self._hold_draft(call, self._separator + call.text.since(0), self.reasoning_tokens)
        elif self._header.strip() and not (self._header_is_marked or "to=" in self._header[:4]):
            self._events.append(Text(self._header))
        self._end_arguments()
        self.in_header, self._header, self._call = True, "", None

    def _start_message(self) -> None:
        channel, recipient = _CHANNEL.search(self._header), _RECIPIENT.search(self._header)
        self.in_header, self._header = False, ""
        self._kind = Reasoning if channel and channel[1] == "analysis" else Text
        self._separator = "\n" if self._kind in self._kinds_written else ""
        if self._tools and recipient:
            namespace, name = recipient.groups()
            if namespace or name in self._tools.callable:
                self._drop_drafts()
                self._call = CallBlock(_Addressed(name), Cursor(closer="<|end|>"))


class _Addressed(CallReader):
    """The body of a message to a function, which holds one call."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self, text: Cursor, call: CallWriter) -> Reading[None]:
        if text.position:
            raise Unreadable
        call.begin(self._name)
        yield from read_lone_arguments(text, call)


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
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
            if (place := CallPlace(at, index)) in results:
                yield messages[results[place]]


def _shown_tool(tool: Message) -> Message:
    """Makes strings of a description and a choice's default, which the template joins to text."""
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
