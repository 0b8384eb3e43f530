"""Which drafts each sequence verifies. Pure: it has no clock, tensor or socket.

A count only changes speed, so nothing here is bound by the promise.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from paceline.worker.speculation.drafters.drafter import Pace, Proposal

_SURE_MATCH = 6  # so long a match is used in place of a model's pass


class DraftCounts(Protocol):
    def is_suspended(self, slot: int) -> bool:
        """If so, the drafter is not asked."""

    def best_of(self, slot: int, proposals: Sequence[Proposal]) -> Proposal:
        """A model's comes last."""

    def better_copied(self, copies: Mapping[int, Proposal], rows: int) -> Collection[int]:
        """The slots for which a model need not run."""

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, pace: Pace) -> int:
        """How many drafts a model should make for each of these slots, up to its room."""

    def worth_going_on(self, made: Mapping[int, Proposal]) -> Collection[int]:
        """As GoOn, for the latest `worth_making`."""

    def observe_pass(self, seconds: float | None) -> None:
        """None if it had much to catch up on."""

    def choose(self, proposals: Mapping[int, Proposal], rows: int, budget: int) -> dict[int, int]:
        """Counts by slot, `budget` at most in all, for a step that has `rows` rows without them."""

    def settle(self, slot: int, tokens: Sequence[int], drafted: int) -> None:
        """The slot gained `tokens` from a verify of `drafted` drafts."""

    def observe_step(self, rows: int, seconds: float, *, prefill: bool) -> None: ...

    def release(self, slot: int) -> None: ...


class FixedCounts:
    """Verifies every proposal whole, while the budget lasts."""

    def is_suspended(self, slot: int) -> bool:
        return False

    def best_of(self, slot: int, proposals: Sequence[Proposal]) -> Proposal:
        return max(proposals, key=lambda each: each.confidence or _SURE_MATCH)

    def better_copied(self, copies: Mapping[int, Proposal], rows: int) -> Collection[int]:
        return {s for s, copy in copies.items() if copy.certain or copy.confidence >= _SURE_MATCH}

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, pace: Pace) -> int:
        return max(rooms.values())

    def worth_going_on(self, made: Mapping[int, Proposal]) -> Collection[int]:
        return made

    def observe_pass(self, seconds: float | None) -> None:
        pass

    def choose(self, proposals: Mapping[int, Proposal], rows: int, budget: int) -> dict[int, int]:
        counts = {}
        for slot, proposal in proposals.items():
            counts[slot] = min(len(proposal.tokens), budget)
            budget -= counts[slot]
        return counts

    def settle(self, slot: int, tokens: Sequence[int], drafted: int) -> None:
        pass

    def observe_step(self, rows: int, seconds: float, *, prefill: bool) -> None:
        pass

    def release(self, slot: int) -> None:
        pass
