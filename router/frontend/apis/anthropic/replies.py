"""Writes a turn as a message: its blocks, and the events that build them."""

import hashlib
from collections.abc import Iterator

from paceline.proto import inference_pb2
from paceline.router.frontend.apis.anthropic.bodies import MessagesBody
from paceline.router.frontend.apis.shared.replies import Json, passed_on, weight_changes
from paceline.router.frontend.apis.shared.turns import TurnWriter, arguments_of
from paceline.router.frontend.formats.chat_format import Call, Event, Reasoning, Text
from paceline.router.frontend.input.lengths import Lengths

_STOP_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "end_turn",
    inference_pb2.FINISH_REASON_LENGTH: "max_tokens",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_use",
    inference_pb2.FINISH_REASON_ABORT: "pause_turn",  # sent back as it is, the turn goes on
}


class MessageWriter(TurnWriter):
    """A call that is not whole is left out of the content, and the turn is no `tool_use`."""

    def __init__(self, body: MessagesBody, request_id: str, model: str, lengths: Lengths) -> None:
        super().__init__(body)
        self._id, self._model = request_id, model
        self._lengths, self._max_tokens = lengths, body.max_tokens
        self._blocks: list[Json] = []
        self._unfinished: dict[int, Call] = {}  # by index

    def reply(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(self._blocks),
            **self._incomplete_content(),
            **self._ending(),
            "usage": self._usage(),
            **self._extensions(),
        }

    def first_events(self) -> list[Json]:
        return [{"type": "message_start", "message": self.reply()}]

    def last_events(self) -> list[Json]:
        ending: Json = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        if self.generation:  # a reload may have come since the first event
            ending["system_fingerprint"] = self.generation.fingerprint
        ending |= weight_changes(self._tokens)
        if self._returns_ids:
            ending["token_ids"] = list(self._tokens.token_ids)
        # The SDK removes such a block when it stops, which would move the indices after it.
        stops = [
            {"type": "content_block_stop", "index": index, "incomplete": True}
            for index in reversed(self._unfinished)
        ]
        return [*stops, ending, {"type": "message_stop"}]

    def keep_alive_event(self) -> Json:
        return {"type": "ping"}

    def _opened(self, part: Event) -> Iterator[Json]:
        yield self._event("start", content_block=_block(part))

    def _grown(self, more: Event) -> Iterator[Json]:
        if isinstance(more, Text):
            yield self._delta({"type": "text_delta", "text": more.text})
        elif isinstance(more, Reasoning):
            yield self._delta({"type": "thinking_delta", "thinking": more.text})
        else:
            yield self._delta({"type": "input_json_delta", "partial_json": more.text})

    def _closed(self, part: Event, last: bool) -> Iterator[Json]:
        block = _block(part)
        if isinstance(part, Call):
            if (arguments := arguments_of(part)) is None:
                self._unfinished[self._index] = part
                return
            block["input"] = passed_on(arguments)
        if isinstance(part, Reasoning):
            yield self._delta({"type": "signature_delta", "signature": block["signature"]})
        yield self._event("stop")
        self._blocks.append(block)

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index, **fields}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _ending(self) -> Json:
        if stop := self._tokens.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": self._stop_reason(), "stop_sequence": None}

    def _stop_reason(self) -> str | None:
        assert self.generation
        reason, made = _STOP_REASONS.get(self._tokens.finish_reason), len(self._tokens.token_ids)
        if reason == "max_tokens" and made != self._max_tokens:
            is_full = len(self.generation.request.prompt) + made >= self._lengths.context
            return "model_context_window_exceeded" if is_full else reason
        if self._unfinished and reason in ("end_turn", "tool_use"):
            return "schema_enforcement_failed"  # which tells a client to run none of the calls
        return reason

    def _incomplete_content(self) -> Json:
        """Returns the field if any call is unfinished."""
        calls = [
            {
                "type": "incomplete_tool_use",
                "tool_use_id": call.id,
                "name": call.name,
                "partial_json": call.text,
            }
            for call in self._unfinished.values()
        ]
        return {"incomplete_content": calls} if calls else {}

    def _usage(self) -> Json:
        assert self.generation
        usage = self.generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _block(part: Event) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Reasoning):
        # Some clients drop thinking that has no signature. It is never checked.
        signature = hashlib.sha256(part.text.encode()).hexdigest() if part.text else ""
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
