"""A sequence, the cluster's only durable state, and the stage that its tokens go to."""

from collections import Counter, abc
from dataclasses import dataclass
from typing import Protocol

from paceline.proto.wire_pb2 import Outcome
from paceline.router.core.cache.allocation import Allocation, BlockKeys
from paceline.router.request import Request

Kept = tuple[abc.Sequence[int], bool]
"""The leading tokens of an outcome that join the sequence, and whether it ends with them."""


class OutputStage(Protocol):
    """Decides where a sequence ends. The scheduler asks before it caches a row or plans a step."""

    def commit(self, outcome: Outcome) -> Kept: ...


@dataclass(slots=True)
class Times:
    """Seconds on the monotonic clock, for the metrics and the log. 0 until it happens."""

    arrived: float = 0
    queued: float = 0
    admitted: float = 0
    first_token: float = 0
    last_token: float = 0
    paused: float = 0  # a total: from the token before each interruption to the token after
    interrupted: bool = False  # by a preemption or a restart, since its last token

    def open_pause(self, now: float) -> float:
        return now - (self.last_token or self.admitted) if self.interrupted else 0


class Sequence:
    """One choice of a request, as tokens: its prompt, then all that its output stage has kept."""

    def __init__(self, request: Request, output: OutputStage) -> None:
        self.request, self.output = request, output
        self.tokens = list(request.prompt)
        self.keys = BlockKeys(self.tokens, request.options.cache_salt)
        # The last token is never fed back, so it needs no row.
        self.max_rows = len(request.prompt) + request.options.max_tokens - 1
        self.is_claim = bool(request.parameters.expected_tokens)  # a reply that is being verified
        self.party: abc.Hashable = self  # the same for all the sequences of one request
        self.last_turn = 0  # at decoding, among those
        self.arrival = 0
        self.priority = 0
        self.precedence = 0.0  # its priority, until it is promoted
        self.uncached_rows = 0  # at its latest admission; an estimate while it waits
        self.owed_rows = 0  # that later prompts have had in its place
        self.allocation: Allocation | None = None
        self.cached_tokens: int | None = None  # at the first admission
        self.forget_scores()
        self.drafted = 0
        self.accepted: Counter[int] = Counter()  # steps, by drafts accepted
        self.crashes = 0  # of the ranks, while it was running
        self.preemptions = 0
        self.strikes, self.clear_at = 0, 0  # crashes that it may have caused, and until what length
        self.times = Times()

    def forget_scores(self) -> None:
        # Leading rows of the prompt that need no logprobs.
        scores = self.request.options.HasField("prompt_logprobs")
        self.scored_rows = 0 if scores else len(self.request.prompt) - 1

    @property
    def place(self) -> tuple[float, int]:
        """In the queue, and against preemption. Lower is better."""
        return self.precedence, self.arrival

    @property
    def rows_to_read(self) -> int:
        return self.allocation.prefill_left if self.allocation else self.uncached_rows

    @property
    def prefill_end(self) -> int:
        """With a grammar the last token is left to a verify, which rank 0 may put off."""
        return len(self.tokens) - bool(self.request.parameters.grammar)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_catching_up(self) -> bool:
        """Its stream was paused by a restart of the ranks."""
        return bool(self.crashes and self.generated)

    @property
    def needs_scores(self) -> bool:
        """Whether each row of its next chunk has logits."""
        is_checking = self.generated and self.is_claim
        return bool(is_checking) or self.scored_rows < len(self.request.prompt) - 1

    @property
    def reusable_rows(self) -> int:
        """Rows that the prefix cache may supply: all but those whose logits or experts are due."""
        if self.request.options.return_routed_experts and not self.generated:
            return 0
        return min(self.scored_rows + self.generated, max(self.prefill_end - 1, 0))
