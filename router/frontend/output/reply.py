"""A reply turns one choice's token updates into what every API reads."""

import logging
from abc import ABC, abstractmethod
from typing import NamedTuple

from paceline.proto.inference_pb2 import FINISH_REASON_ABORT, Choice, FinishReason, Logprobs
from paceline.router.errors import GenerationFailed, RequestError
from paceline.router.frontend.formats.chat_format import Call, Event, Reasoning, Text
from paceline.router.request import Request, token_bytes
from paceline.router.updates import Ending, TokenUpdate

logger = logging.getLogger(__name__)


class Delta(NamedTuple):
    """What one choice has gained since it was last read."""

    tokens: Choice  # It has the index, ids, logprobs and ending. What they say is in `events`.
    events: list[Event]

    def flattened(self, into: Choice | None = None) -> Choice:
        """Joins the events, for an API with a field for each kind and no order between them."""
        choice = Choice() if into is None else into
        choice.CopyFrom(self.tokens)
        if len(events := self.events) == 1 and isinstance(
            events[0], Text
        ):  # This is the usual case.
            choice.text = events[0].text
            return choice
        choice.text = "".join(each.text for each in events if isinstance(each, Text))
        choice.reasoning = "".join(each.text for each in events if isinstance(each, Reasoning))
        for call in (each for each in events if isinstance(each, Call)):
            choice.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.text)
        return choice


class Reply(ABC):
    """Keeps what one choice has made until it is read."""

    routed_expert_bytes = 0  # So many are held until the end, for each token of prompt and reply.

    def __init__(self, request: Request) -> None:
        options = request.options
        self.request = request
        self.length = 0
        self.ending: Ending | None = None
        self.finish_reason = FinishReason.ValueType(0)
        self.error: RequestError | None = None
        self.prompt_logprobs: list[Logprobs] = []
        self.token_bytes = token_bytes(options.logprobs if options.HasField("logprobs") else None)
        self._unread = Choice(index=request.choice, seed=options.seed)

    @property
    def ended(self) -> bool:
        return self.ending is not None

    @property
    def reasoning_tokens(self) -> int:
        return 0

    def add(self, update: TokenUpdate) -> int:
        """Returns how many of the tokens it kept. It may end before the core has seen a reason."""
        if self.ending is not None:
            return 0
        before = self.length
        try:
            self._add(update)
        except Exception as error:  # It runs in the lane, which one reply's fault must not end.
            logger.exception("a reply could not be written")
            self.ending = Ending.ERROR
            self.error = GenerationFailed(f"the reply could not be written: {error!r:.200}")
        return self.length - before

    @abstractmethod
    def _add(self, update: TokenUpdate) -> None: ...

    def abort(self) -> None:
        self._end(Ending.ABORT, FINISH_REASON_ABORT)

    def _end(self, ending: Ending, reason: FinishReason.ValueType) -> None:
        self.ending = ending
        self.finish_reason = self._unread.finish_reason = reason

    def note_weight_change(self, token_index: int, fingerprint: str) -> None:
        self._unread.weight_changes.add(token_index=token_index, system_fingerprint=fingerprint)

    def take(self) -> Delta:
        tokens, self._unread = self._unread, Choice()
        self._unread.index = self.request.choice
        return Delta(tokens, self._take_events())

    def _take_events(self) -> list[Event]:
        return []
