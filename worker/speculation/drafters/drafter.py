"""The seam for speculation. A drafter only suggests tokens, so it can never change a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(slots=True)
class DraftOrder:
    """Asks for a slot's drafts."""

    slot: int
    tokens: Sequence[int]  # the slot's whole history; it only grows until the slot is released
    limit: int


@dataclass(slots=True)
class Proposal:
    """Drafts on offer, of which the controller may take the first few."""

    tokens: Sequence[int] = ()
    confidence: int = 0  # the length of a match, or 0 for a model's
    certain: int = 0  # leading tokens that the request's rules force


class Drafter(Protocol):
    """One that runs on rank 0 alone, from the tokens."""

    def propose(self, orders: Sequence[DraftOrder]) -> list[Proposal]:
        """For each order, up to `limit` tokens that may follow its history."""

    def release(self, slot: int) -> None:
        """Forgets the slot, whose next user is another sequence."""
