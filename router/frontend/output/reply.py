"""The record of a sequence's output, from which every API reads."""

import logging
from abc import ABC, abstractmethod
from typing import NamedTuple

from paceline.proto.inference_pb2 import FINISH_REASON_ABORT, Choice, FinishReason, Logprobs
from paceline.proto.wire_pb2 import Outcome
from paceline.router.core.scheduling.sequence import Kept
from paceline.router.errors import GenerationFailed, RequestError
from paceline.router.frontend.formats.chat_format import Call, Event, Reasoning, Text
from paceline.router.request import Request, token_bytes

logger = logging.getLogger(__name__)


class Delta(NamedTuple):
    """What one choice has gained since it was last read."""

    tokens: Choice  # the index, ids, logprobs and ending; what they say is in `events`
    events: list[Event]

    def flattened(self, into: Choice | None = None) -> Choice:
        """For an API that has a field for each kind of event, and no order between them."""
        choice = Choice() if into is None else into
        choice.CopyFrom(self.tokens)
        if len(events := self.events) == 1 and isinstance(events[0], Text):  # nearly always
            choice.text = events[0].text
            return choice
        choice.text = "".join(each.text for each in events if isinstance(each, Text))
        choice.reasoning = "".join(each.text for each in events if isinstance(each, Reasoning))
        for call in (each for each in events if isinstance(each, Call)):
            choice.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.text)
        return choice


class Reply(ABC):
    """A sequence's output stage: it says which tokens count, and keeps them until they are read."""

    needs_audio = False  # after its last token, before the request is done
    route_bytes = 0  # for each token of the prompt and the reply, unread until it ends

    def __init__(self, request: Request) -> None:
        options = request.options
        self.request = request
        self.length = 0
        self.finish_reason = FinishReason.ValueType(0)
        self.error: RequestError | None = None
        self.prompt_logprobs: list[Logprobs] = []
        self._wants_logprobs = options.HasField("logprobs")
        self.token_bytes = token_bytes(options.logprobs if self._wants_logprobs else None)
        self._unread = Choice(index=request.choice, seed=options.seed)

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def reasoning_tokens(self) -> int:
        return 0

    def commit(self, outcome: Outcome) -> Kept:
        """It runs in the lane, which a fault in one reply must not end."""
        try:
            return self._commit(outcome)
        except Exception as error:
            logger.exception("a reply could not be written")
            self.error = GenerationFailed(f"the reply could not be written: {error!r:.200}")
            return (), True

    @abstractmethod
    def _commit(self, outcome: Outcome) -> Kept: ...

    def abort(self) -> None:
        if not self.length:
            self.prompt_logprobs.clear()  # they may cover only a part of the prompt
        self.finish_reason = self._unread.finish_reason = FINISH_REASON_ABORT

    def note_weight_change(self, token_index: int, fingerprint: str) -> None:
        self._unread.weight_changes.add(token_index=token_index, system_fingerprint=fingerprint)

    def take(self) -> Delta:
        tokens, self._unread = self._unread, Choice()
        self._unread.index = self.request.choice
        return Delta(tokens, self._take_events())

    def _take_events(self) -> list[Event]:
        return []
