"""A turn as a response: its items, and the numbered events that build them."""

import time
from collections.abc import Iterator
from itertools import count

from paceline.proto.inference_pb2 import (
    FINISH_REASON_ABORT,
    FINISH_REASON_LENGTH,
    FINISH_REASON_TOOL_CALLS,
    Usage,
)
from paceline.router.api.http_exchange import HttpError
from paceline.router.api.openai.framing import OpenAiFraming
from paceline.router.api.openai.replies import Json
from paceline.router.api.responses.bodies import ResponsesBody
from paceline.router.api.responses.tools import Toolbox, custom_input
from paceline.router.api.turns.writer import TurnWriter, as_named_events
from paceline.router.formats.events import Call, Event, Reasoning, Text

_REPEATED = {"instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text"}
_CUT_SHORT = {FINISH_REASON_LENGTH: "max_output_tokens", FINISH_REASON_ABORT: "abort"}


class ResponseWriter(TurnWriter):
    def __init__(self, body: ResponsesBody, toolbox: Toolbox, request_id: str, model: str) -> None:
        super().__init__(body)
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
            **given,
            "tools": [tool.model_dump(exclude_unset=True) for tool in toolbox.offered],
            "parallel_tool_calls": body.parallel_tool_calls,
            "metadata": body.metadata,
        }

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
        return as_named_events({**each, "sequence_number": next(self._numbers)} for each in events)

    def _status(self) -> str:
        if self._error:
            return "failed"
        if not (reason := self._tokens.finish_reason):
            return "in_progress"
        return "incomplete" if reason in _CUT_SHORT else "completed"

    def _opened(self, part: Event) -> Iterator[Json]:
        yield self._item_event("added", self._item(part, "in_progress"))
        if not isinstance(part, Call):
            yield self._event(part, "content_part.added", part=_content(part))

    def _grown(self, more: Event) -> Iterator[Json]:
        assert self._part
        if isinstance(more, Text):
            yield self._event(more, "output_text.delta", delta=more.text, logprobs=[])
        elif isinstance(more, Reasoning):
            yield self._event(more, "reasoning_text.delta", delta=more.text)
        elif not self._is_custom(self._part):  # whose input is known only from the whole JSON
            yield self._event(self._part, "function_call_arguments.delta", delta=more.text)

    def _closed(self, part: Event, last: bool) -> Iterator[Json]:
        reason = self._tokens.finish_reason
        is_call = isinstance(part, Call)
        cut = reason != FINISH_REASON_TOOL_CALLS if is_call else reason in _CUT_SHORT
        item = self._item(part, "incomplete" if last and cut else "completed")
        if isinstance(part, Text):
            yield self._event(part, "output_text.done", text=part.text, logprobs=[])
        elif isinstance(part, Reasoning):
            yield self._event(part, "reasoning_text.done", text=part.text)
        elif self._is_custom(part):
            yield self._event(part, "custom_tool_call_input.delta", delta=item["input"])
            yield self._event(part, "custom_tool_call_input.done", input=item["input"])
        else:
            done = "function_call_arguments.done"
            yield self._event(part, done, name=item["name"], arguments=part.text)
        if not is_call:
            yield self._event(part, "content_part.done", part=_content(part))
        yield self._item_event("done", item)
        self._items.append(item)

    def _item(self, part: Event, status: str) -> Json:
        item = {"id": self._item_id(part), "status": status}
        if isinstance(part, Call):
            callee = self._toolbox.callee(part.name)
            item |= {"call_id": part.id, "name": callee.name}
            if callee.namespace:
                item["namespace"] = callee.namespace
            if callee.custom:
                return {"type": "custom_tool_call", **item, "input": custom_input(part.text)}
            return {"type": "function_call", **item, "arguments": part.text}
        content = [_content(part)] if part.text else []
        if isinstance(part, Text):
            return {"type": "message", **item, "role": "assistant", "content": content}
        return {"type": "reasoning", **item, "summary": [], "content": content}

    def _is_custom(self, part: Event) -> bool:
        return isinstance(part, Call) and self._toolbox.callee(part.name).custom

    def _item_id(self, part: Event) -> str:
        prefix = (
            "ctc"
            if self._is_custom(part)
            else {Text: "msg", Reasoning: "rs", Call: "fc"}[type(part)]
        )
        return f"{prefix}_{self._id}_{len(self._items)}"

    def _item_event(self, stage: str, item: Json) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": len(self._items), "item": item}

    def _event(self, about: Event, kind: str, **fields: object) -> Json:
        place = {"item_id": self._item_id(about), "output_index": len(self._items)}
        if not isinstance(about, Call):
            place["content_index"] = 0
        return {"type": f"response.{kind}", **place, **fields}


def _content(part: Event) -> Json:
    if isinstance(part, Reasoning):
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
