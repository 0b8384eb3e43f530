"""Decides who goes first. An order changes when tokens come, and never which.

A policy's order has two exceptions: short prompts overtake long ones, and a sequence that others
keep passing is promoted.

Invariant: neither can starve a sequence. A long prompt keeps about half of the rows for prompts,
and one admission in so many promotes the oldest sequence that a better priority has passed.
"""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import chain, takewhile
from math import inf
from typing import Protocol

from paceline.router.core.scheduling.sequence import BY_PLACE, Sequence


class Policy(Protocol):
    """The scheduler's one source of order: for admission, prefill and preemption."""

    def priority(self, sequence: Sequence) -> int:
        """Lower goes first, and the highest on a home is preempted first. Ties go by arrival.

        It is asked once, on arrival, so two sequences can never preempt each other in turn.
        """


class ArrivalOrder:
    """Serves sequences as they come."""

    def priority(self, sequence: Sequence) -> int:
        return 0


class PriorityOrder:
    """Goes by each request's own `priority`."""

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

    def order(self, short: Iterable[Sequence], long: list[Sequence]) -> Iterator[Sequence]:
        """Merges two lists that are in order of place. A much shorter long one goes first too."""
        first = self._first_long = long[0] if long else None
        if first is None or first.owed_rows >= self._step_rows:
            return iter(merge(short, long, key=BY_PLACE))
        half = first.rows_to_read / 2

        def turn(sequence: Sequence) -> tuple[float, int]:
            if not self.is_long(sequence):
                return sequence.precedence, 0
            return sequence.priority, 2 if sequence.rows_to_read > half else 1

        return iter(merge(short, sorted(long, key=turn), key=turn))

    def note(self, sequence: Sequence, rows: int) -> None:
        """Hears that a sequence has been given so many rows of the step."""
        first = self._first_long
        if sequence is first:
            first.owed_rows = max(first.owed_rows - rows, 0)
        elif first and sequence.place > first.place:
            first.owed_rows = min(first.owed_rows + rows, 2 * self._step_rows)


class Ageing:
    """A promoted sequence goes before every priority, for the rest of its life."""

    def __init__(self) -> None:
        self._passes = 0

    def note(self, admitted: Sequence, *queues: list[Sequence]) -> Sequence | None:
        """Counts an admission, and returns any sequence to promote. The queues are sorted."""
        if admitted.precedence == -inf:
            return None

        def is_behind(sequence: Sequence) -> bool:
            return sequence.precedence > admitted.precedence

        behind = chain.from_iterable(takewhile(is_behind, reversed(each)) for each in queues)
        passed = (each for each in behind if each.arrival < admitted.arrival)
        if (one := next(passed, None)) is None:
            return None
        self._passes = (self._passes + 1) % PASSES_TO_PROMOTE
        return None if self._passes else min([one, *passed], key=lambda each: each.arrival)
