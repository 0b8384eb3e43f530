"""The seam for choosing tokens. One rule samples every row: prefill, decode and verify."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from paceline.proto.inference_pb2 import Logprobs
from paceline.proto.wire_pb2 import Admission

NOT_FINITE = "the model's logits are not finite"


@dataclass(slots=True)
class SampleOrder:
    """A span's rows of logits: first those that score the prompt, then those to sample from."""

    slot: int
    scored: Sequence[int] = ()  # the prompt token that follows each scoring row
    samples: bool = True  # if so, one row follows the slot's tokens, and one follows each draft
    drafts: Sequence[int] = ()
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        self.rows = len(self.scored) + (1 + len(self.drafts) if self.samples else 0)


class Sampled(NamedTuple):
    """What an order gave. Its fields are an Outcome's, which costs far more to make and read."""

    tokens: list[int]
    error: str = ""
    dead_end: bool = False
    complete: bool = False
    known_rows: int = 0
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()


class PendingSamples(Protocol):
    """A step's samples, which the device may still be working out."""

    @property
    def tokens(self) -> Tensor:
        """Holds each row's sample on the device, or -1 where there is none."""

    def ready(self) -> bool:
        """Says whether `commit` would return without waiting for the device."""

    def commit(self) -> list[Sampled]:
        """Returns each order's accepted drafts and one token more, unless sampling failed there."""


class SamplingRule(Protocol):
    """Turns rows of logits into each slot's tokens."""

    def admit(self, admission: Admission) -> None: ...

    def release(self, slot: int) -> None: ...

    def bars_feeding(self, slots: Sequence[int]) -> bool:
        """Says whether any of these slots needs its sample read before its next step starts."""

    def unready(self, slots: Sequence[int], patience: float) -> set[int]:
        """Returns the slots that would hold up a step, after `patience` seconds if all would."""

    def forced_tokens(self, slot: int) -> Sequence[int]:
        """Returns the slot's next tokens, as far as they are certain without the model."""

    def count_legal(self, slot: int, drafts: Sequence[int]) -> int:
        """Counts the leading drafts that could be sampled with another token to follow."""

    def launch(self, logits: Tensor, orders: Sequence[SampleOrder]) -> PendingSamples:
        """Starts to sample `logits`, which holds the orders' rows in turn.

        The last launch must have been committed.
        """
