"""Writes a turn as a response: its items, and the numbered events that build them."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from msgspec import Raw

from paceline.proto.inference_pb2 import (
    FINISH_REASON_ABORT,
    FINISH_REASON_LENGTH,
    Logprobs,
    Usage,
)
from paceline.router.frontend.apis.responses.bodies import ResponsesBody
from paceline.router.frontend.apis.responses.tools import CustomInput, Toolbox, custom_input
from paceline.router.frontend.apis.shared.framing import OpenAiFraming
from paceline.router.frontend.apis.shared.logprobs import chat_logprobs
from paceline.router.frontend.apis.shared.replies import Json, passed_on
from paceline.router.frontend.apis.shared.turns import TurnWriter, arguments_of, as_named_events
from paceline.router.frontend.formats.chat_format import Call, Event, Reasoning, Text
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.http.exchange import HttpError
from paceline.router.frontend.input.text_request import TextRequest
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta
from paceline.router.frontend.output.text_reply import TextReply
from paceline.router.updates import Ending, TokenUpdate

_REPEATED = {"instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text"}
# Codex goes on after "interrupted", and takes any other reason for an error.
_CUT_SHORT = {FINISH_REASON_LENGTH: "max_output_tokens", FINISH_REASON_ABORT: "interrupted"}
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}


class ResponseWriter(TurnWriter):
    """Clients run any call that is done, whatever its status.

    So a function's unfinished arguments stay the broken JSON that they are, which no client can
    parse. Other calls have no such form, and are never done unless they are whole.
    """

    def __init__(
        self,
        body: ResponsesBody,
        toolbox: Toolbox,
        tokenizer: Tokenizer,
        request_id: str,
        model: str,
    ) -> None:
        super().__init__(body)
        self._tokenizer, self._wants_logprobs = tokenizer, body.wants_logprobs
        self._logprobs: _TextLogprobs | None = None
        # These four belong to the part that is open.
        self._open_kind = ""
        self._place: Json = {}  # Its events name it by these fields.
        self._scores: list[Raw] = []
        self._input = CustomInput()
        self._toolbox, self._id, self._model = toolbox, request_id, model
        self._created, self._numbers = int(time.time()), count()
        self._items: list[Json] = []
        self._error: HttpError | None = None
        given = body.model_dump(
            include={*_REPEATED, "tool_choice"}, exclude_unset=True, by_alias=True
        )
        self._asked = {
            **dict.fromkeys(sorted(_REPEATED)),
            "tool_choice": "auto",
            **{name: passed_on(value) for name, value in given.items()},
            "tools": [passed_on(tool.model_dump(exclude_unset=True)) for tool in toolbox.declared],
            "parallel_tool_calls": body.parallel_tool_calls,
            "metadata": passed_on(body.metadata),
            "truncation": body.truncation,
            "top_logprobs": body.top_logprobs,
        }

    def start(self, generation: Generation) -> None:
        super().start(generation)
        if self._wants_logprobs:
            assert isinstance(generation.request, TextRequest)
            self._logprobs = _TextLogprobs(generation.request, self._tokenizer)

    def add(self, delta: Delta) -> list[Json]:
        if self._logprobs:
            self._logprobs.add(delta.logprobs())
        return super().add(delta)

    def reply(self) -> Json:
        error, status = self._error, self._status()
        ended = self.generation if status != "in_progress" else None
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": error and {"code": error.code, "message": error.message},
            "incomplete_details": (
                {"reason": _CUT_SHORT[self._tokens.finish_reason]}
                if status == "incomplete"
                else None
            ),
            "output": list(self._items),
            "usage": ended and _usage(ended.usage()),
            "store": False,
            **self._asked,
            **self._extensions(),
        }

    def first_events(self) -> list[Json]:
        return [{"type": "response.created", "response": self.reply()}, self.keep_alive_event()]

    def last_events(self) -> list[Json]:
        return [{"type": f"response.{self._status()}", "response": self.reply()}]

    def keep_alive_event(self) -> Json:
        """Codex's idle timer counts events, and not comments."""
        return {"type": "response.in_progress", "response": self.reply()}

    def failure_events(self, error: HttpError) -> list[Json]:
        """OpenAI's SDK raises at the first, and Codex reads the second."""
        self._error, body = error, OpenAiFraming().error_body(error)
        return [{**body["error"], **body, "type": "error"}, *self.last_events()]

    def spell(self, events: list[Json]) -> bytes:
        for event in events:
            event["sequence_number"] = next(self._numbers)
        return as_named_events(events)

    def _status(self) -> str:
        if self._error:
            return "failed"
        if not (reason := self._tokens.finish_reason):
            return "in_progress"
        return "incomplete" if reason in _CUT_SHORT else "completed"

    def _opened(self, part: Event) -> Iterator[Json]:
        self._open_kind, self._scores, self._input = self._kind(part), [], CustomInput()
        self._place = {"item_id": self._item_id(part), "output_index": self._index}
        yield self._item_event("added", self._item(part, "in_progress"))
        if not isinstance(part, Call):
            self._place["content_index"] = 0
            yield self._event("content_part.added", part=self._content(part))

    def _grown(self, more: Event) -> Iterator[Json]:
        match self._open_kind:
            case "message":
                scores = self._logprobs.take(more.text) if self._logprobs else []
                self._scores += scores
                yield self._event("output_text.delta", delta=more.text, logprobs=scores)
            case "reasoning":
                yield self._event("reasoning_text.delta", delta=more.text)
            case "function":
                yield self._event("function_call_arguments.delta", delta=more.text)
            case "custom" if text := self._input.push(more.text):
                yield self._event("custom_tool_call_input.delta", delta=text)

    def _closed(self, part: Event, last: bool) -> Iterator[Json]:
        kind, cut = self._open_kind, last and self._tokens.finish_reason in _CUT_SHORT
        if isinstance(part, Call):
            cut = arguments_of(part) is None
            if cut and kind != "function":
                return
        item = self._item(part, "incomplete" if cut else "completed")
        match kind:
            case "message":
                yield self._event("output_text.done", text=part.text, logprobs=self._scores)
            case "reasoning":
                yield self._event("reasoning_text.done", text=part.text)
            case "function":
                done = "function_call_arguments.done"
                yield self._event(done, name=item["name"], arguments=part.text)
            case "custom":
                if rest := item["input"][self._input.length :]:
                    yield self._event("custom_tool_call_input.delta", delta=rest)
                yield self._event("custom_tool_call_input.done", input=item["input"])
        if not isinstance(part, Call):
            yield self._event("content_part.done", part=self._content(part))
        yield self._item_event("done", item)
        self._items.append(item)

    def _item(self, part: Event, status: str) -> Json:
        item = {"id": self._item_id(part), "status": status}
        if isinstance(part, Call):
            return item | self._call(part)
        content = [self._content(part)] if part.text else []
        if isinstance(part, Text):
            return {"type": "message", **item, "role": "assistant", "content": content}
        return {"type": "reasoning", **item, "summary": [], "content": content}

    def _call(self, call: Call) -> Json:
        callee, item = self._toolbox.callee(call.name), {"call_id": call.id}
        if callee.kind == "tool_search":
            arguments = passed_on(arguments_of(call) or {})
            return {
                "type": "tool_search_call",
                **item,
                "execution": "client",
                "arguments": arguments,
            }
        item["name"] = callee.name
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.kind == "custom":
            return {"type": "custom_tool_call", **item, "input": custom_input(call)}
        return {"type": "function_call", **item, "arguments": call.text}

    def _content(self, part: Event) -> Json:
        if isinstance(part, Reasoning):
            return {"type": "reasoning_text", "text": part.text}
        scores = list(self._scores)
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": scores}

    def _kind(self, part: Event) -> str:
        if isinstance(part, Call):
            return self._toolbox.callee(part.name).kind
        return "message" if isinstance(part, Text) else "reasoning"

    def _item_id(self, part: Event) -> str:
        return f"{_ID_PREFIXES[self._kind(part)]}_{self._id}_{self._index}"

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": self._index, "item": item}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", **self._place, **fields}


@dataclass(slots=True)
class _Placed:
    entry: Logprobs
    start: int  # how many characters of text had come before its token


class _Rereading(TextReply):
    def is_marker(self, token: int) -> bool:
        """Tells whether the token, if it comes next, divides or ends the reply."""
        return token in self._stop_ids or self._reader.is_marker(token)

    def reread(self, token: int) -> Delta:
        at_limit = self.length + 1 == self.request.options.max_tokens
        ending = Ending.STOP_ID if token in self._stop_ids else Ending.LENGTH if at_limit else None
        self.add(TokenUpdate(self.request.choice, [token], ending))
        return self.take()


class _TextLogprobs:
    """Finds the logprobs of a reply's text, without those of its reasoning, calls and markers.

    A delta does not say which tokens made which event, so they are read again, one at a time.
    """

    def __init__(self, request: TextRequest, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._reply = tokenizer, _Rereading(request, tokenizer)
        self._placed: deque[_Placed] = deque()
        self._read = self._taken = 0  # characters of text

    def add(self, entries: Iterable[Logprobs]) -> None:
        for entry in entries:
            is_marker = self._reply.is_marker(token := entry.token_id)
            shown, reasoning, calls = self._reply.reread(token).by_kind()
            if self._holds_tokens and shown[:1].strip():  # The blank lines before it were trimmed.
                self._drop_held(lambda token: self._tokenizer.bytes_of(token).isspace())
            if not is_marker:
                self._placed.append(_Placed(entry, self._read))
            self._read += len(shown)
            if is_marker or reasoning or calls:
                self._drop_held(lambda _: True)

    @property
    def _holds_tokens(self) -> bool:
        return bool(self._placed) and self._placed[-1].start == self._read

    def _drop_held(self, is_no_text: Callable[[int], bool]) -> None:
        """Drops those of the last tokens, which have shown no text yet, that are no text."""
        held: list[_Placed] = []
        while self._holds_tokens:
            held.append(self._placed.pop())
        for each in reversed(held):
            if not is_no_text(each.entry.token_id):
                self._placed.append(each)

    def take(self, text: str) -> list[Raw]:
        """Returns the entries of the reply's next `text`."""
        self._taken += len(text)
        due = []
        while self._placed and self._placed[0].start < self._taken:
            due.append(self._placed.popleft().entry)
        return chat_logprobs(due, self._tokenizer, as_ids=False)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
