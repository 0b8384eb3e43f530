"""Finds the sequence that crashes the ranks, so that it takes no other with it.

A crash counts against each sequence in the plans in flight, until that sequence gets past the
place where it was. With two against it, it is a *suspect*, whose spans run alone. So a third can
only be its own.
"""

from collections import deque
from collections.abc import Iterable

from paceline.router.core.scheduling.sequence import Sequence

MOST_STRIKES = 3


class Quarantine:
    """While there are suspects, each takes a step in turn, and then all the others take one."""

    def __init__(self) -> None:
        self._turns: deque[Sequence | None] = deque([None])
        self._suspects: set[Sequence] = set()

    @property
    def suspects(self) -> int:
        return len(self._suspects)

    def blame(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            # Two plans in flight may each have added a whole verify.
            reach = 2 * (1 + sequence.request.options.max_drafts)
            sequence.strikes, sequence.clear_at = sequence.strikes + 1, len(sequence.tokens) + reach
            if sequence.strikes == MOST_STRIKES - 1:
                self._turns.append(sequence)
                self._suspects.add(sequence)

    def note_progress(self, sequence: Sequence) -> None:
        if len(sequence.tokens) >= sequence.clear_at:
            sequence.strikes = 0
            self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        if sequence in self._suspects:
            self._suspects.remove(sequence)
            self._turns.remove(sequence)

    def next_turn(self) -> None:
        self._turns.rotate(-1)

    def may_run(self, sequence: Sequence) -> bool:
        alone = self._turns[0]
        return sequence is alone if alone else sequence not in self._suspects
