"""A reply turns one choice's token updates into what every API reads."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from paceline.proto.inference_pb2 import (
    FINISH_REASON_ABORT,
    FINISH_REASON_UNSPECIFIED,
    Choice,
    FinishReason,
    Logprobs,
    WeightChange,
)
from paceline.router.errors import GenerationFailed, RequestError
from paceline.router.frontend.formats.chat_format import Call, Event, Reasoning, Text
from paceline.router.request import Request, token_bytes
from paceline.router.updates import Ending, TokenUpdate

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Delta:
    """What one choice has gained since it was last read. Its fields are named as a `Choice`'s.

    One is made for each token of a stream, and a protobuf message would cost several times as much.
    """

    index: int
    token_ids: list[int] = field(default_factory=list)
    events: Sequence[Event] = ()  # They are what the tokens say.
    # Parsed, they would take many times the memory that the limits count.
    encoded_logprobs: list[bytes] = field(default_factory=list)
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    stop_string: str | None = None
    stop_token_id: int | None = None
    seed: int | None = None
    weight_changes: tuple[WeightChange, ...] = ()
    routed_experts: bytes = b""

    def logprobs(self) -> Iterator[Logprobs]:
        return map(Logprobs.FromString, self.encoded_logprobs)

    def by_kind(self) -> tuple[str, str, list[Call]]:
        """Returns the text, the reasoning and the calls, for an API with no order between them."""
        text, reasoning, calls = "", "", []
        for event in self.events:
            if isinstance(event, Text):
                text += event.text
            elif isinstance(event, Reasoning):
                reasoning += event.text
            else:
                calls.append(event)
        return text, reasoning, calls

    def flattened(self, into: Choice | None = None) -> Choice:
        choice = Choice() if into is None else into
        choice.index, choice.finish_reason = self.index, self.finish_reason
        choice.token_ids.extend(self.token_ids)
        choice.text, choice.reasoning, calls = self.by_kind()
        for call in calls:
            choice.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.text)
        for encoded in self.encoded_logprobs:
            choice.logprobs.add().MergeFromString(encoded)
        if self.stop_token_id is not None:
            choice.stop_token_id = self.stop_token_id
        if self.stop_string is not None:
            choice.stop_string = self.stop_string
        if self.seed is not None:
            choice.seed = self.seed
        if self.weight_changes:
            choice.weight_changes.extend(self.weight_changes)
        if self.routed_experts:
            choice.routed_experts = self.routed_experts
        return choice


class Reply(ABC):
    """Keeps what one choice has made until it is read."""

    routed_expert_bytes = 0  # So many are held until the end, for each token of prompt and reply.

    def __init__(self, request: Request) -> None:
        options = request.options
        self.request = request
        self.length = 0
        self.ending: Ending | None = None
        self.finish_reason = FINISH_REASON_UNSPECIFIED
        self.error: RequestError | None = None
        self.prompt_logprobs: list[Logprobs] = []
        self.token_bytes = token_bytes(options.logprobs if options.HasField("logprobs") else None)
        self._unread = Delta(request.choice, seed=options.seed)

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
        change = WeightChange(token_index=token_index, system_fingerprint=fingerprint)
        self._unread.weight_changes += (change,)

    def take(self) -> Delta:
        delta, self._unread = self._unread, Delta(self._unread.index)
        delta.events = self._take_events()
        return delta

    def _take_events(self) -> list[Event]:
        return []
