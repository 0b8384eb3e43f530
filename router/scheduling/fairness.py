"""The two exceptions to a policy's order: short prompts overtake long ones, and the passed age.

Invariant: neither can starve a sequence. A long prompt keeps about half of the rows for prompts,
and one admission in so many promotes the oldest sequence that a better priority has passed.
"""

from collections.abc import Iterable
from math import inf

from paceline.router.scheduling.sequence import Sequence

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
