"""The seam for choosing tokens. One rule picks every row: prefill, decode and verify."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from paceline.proto.wire_pb2 import Admission, Outcome


@dataclass(slots=True)
class SampleOrder:
    """A span's rows of logits: those that score the prompt, then those to pick from."""

    slot: int
    scored: Sequence[int] = ()  # the prompt token that follows each scoring row
    picks: bool = True  # if so, one row after the slot's tokens, and one more after each draft
    drafts: Sequence[int] = ()
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        self.rows = len(self.scored) + self.picks + len(self.drafts)


class PendingSamples(Protocol):
    """A step's picks, which the device may still be working out."""

    @property
    def tokens(self) -> Tensor:
        """Each row's pick, on the device; -1 where there is none."""

    def ready(self) -> bool:
        """Whether `commit` would not have to wait for the device."""

    def commit(self) -> list[Outcome]:
        """For each order, the accepted drafts and one token more, unless picking failed there."""


class SamplingRule(Protocol):
    """How rows of logits become a slot's tokens."""

    def admit(self, admission: Admission) -> None: ...

    def release(self, slot: int) -> None: ...

    def bars_feeding(self, slots: Sequence[int]) -> bool:
        """Whether one of them needs its pick read before its next step starts."""

    def unready(self, slots: Sequence[int], patience: float) -> set[int]:
        """Those whose next pick would hold up the step. If all would, it waits so many seconds."""

    def forced_tokens(self, slot: int) -> Sequence[int]:
        """The slot's next tokens, as far as they are certain without the model."""

    def count_legal(self, slot: int, drafts: Sequence[int]) -> int:
        """How many leading drafts could be picked with another token to follow."""

    def launch(self, logits: Tensor, orders: Sequence[SampleOrder]) -> PendingSamples:
        """`logits` holds the orders' rows in turn. Earlier picks must have been committed."""


def committed_rows(drafts: Sequence[int], picks: Sequence[int]) -> int:
    """Rows of a verify that stay in the cache: the anchor, then each draft up to the first miss."""
    rows = 1
    while rows <= len(drafts) and drafts[rows - 1] == picks[rows - 1]:
        rows += 1
    return rows
