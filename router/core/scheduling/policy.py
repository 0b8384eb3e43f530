"""Who goes first. An order changes when tokens come, never which.

The two exceptions to a policy's order: short prompts overtake long ones, and the passed age.

Invariant: neither can starve a sequence. A long prompt keeps about half of the rows for prompts,
and one admission in so many promotes the oldest sequence that a better priority has passed.
"""

from collections.abc import Iterable
from math import inf
from typing import Protocol

from paceline.router.core.scheduling.sequence import Sequence


class Policy(Protocol):
    """The scheduler's one source of order: for admission, prefill and preemption."""

    def priority(self, sequence: Sequence) -> int:
        """Lower goes first, and the highest on a home is preempted first. Ties go by arrival.

        It is asked once, on arrival, so two sequences can never preempt each other in turn.
        """


class ArrivalOrder:
    """First come, first served."""

    def priority(self, sequence: Sequence) -> int:
        return 0


class PriorityOrder:
    """By each request's own `priority`."""

    def priority(self, sequence: Sequence) -> int:
        return sequence.request.options.priority


POLICIES: dict[str, Policy] = {"fcfs": ArrivalOrder(), "priority": PriorityOrder()}


PASSES_TO_PROMOTE = 16


class Overtaking:
    """Orders the prompts of each step. One is *long* if it needs more than a whole step."""

    def __init__(self, step_rows: int) -> None:
        self._step_rows = step_rows
        self._first_long: Sequence | None = None

    def is_long(self, sequence: Sequence) -> bool:
        return sequence.uncached_rows > self._step_rows

    def order(self, prompts: list[Sequence]) -> list[Sequence]:
        """They come in order of place. Of long ones, a much shorter goes first too."""
        first = self._first_long = next(filter(self.is_long, prompts), None)
        if first is None or first.owed_rows >= self._step_rows:
            return prompts

        def turn(sequence: Sequence) -> tuple[float, int]:
            if not self.is_long(sequence):
                return sequence.precedence, 0
            return sequence.priority, 1 + (2 * sequence.rows_to_read > first.rows_to_read)

        return sorted(prompts, key=turn)

    def note(self, sequence: Sequence, rows: int) -> None:
        """It has been given so many rows of the step."""
        first = self._first_long
        if sequence is first:
            first.owed_rows = max(first.owed_rows - rows, 0)
        elif first and sequence.place > first.place:
            first.owed_rows = min(first.owed_rows + rows, 2 * self._step_rows)


class Ageing:
    """A promoted sequence goes before every priority, for the rest of its life."""

    def __init__(self) -> None:
        self._passes = 0

    def promote(self, admitted: Sequence, prompts: Iterable[Sequence]) -> bool:
        """Counts an admission. Returns whether that has changed the order."""
        passed = [
            each
            for each in prompts
            if each.precedence > admitted.precedence > -inf and each.arrival < admitted.arrival
        ]
        self._passes += bool(passed)
        if self._passes < PASSES_TO_PROMOTE:
            return False
        min(passed, key=lambda each: each.arrival).precedence, self._passes = -inf, 0
        return True
