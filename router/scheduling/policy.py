"""Who goes first. An order changes when tokens come, never which."""

from collections.abc import Iterable
from typing import Protocol

from paceline.router.scheduling.sequence import Sequence


class Policy(Protocol):
    """The scheduler's one source of order: for admission, prefill and preemption."""

    def precedence(self, sequence: Sequence) -> float:
        """Lower goes first, and the highest on a home is preempted first. Ties go by arrival.

        It is asked once, on arrival, so two sequences can never preempt each other in turn. It
        must grow with `arrival`, or later sequences could starve this one.
        """

    def prefill_queue(
        self, admitted: list[Sequence], waiting: list[Sequence]
    ) -> Iterable[Sequence]:
        """Who takes a step's rows for prompts, in turn. Both lists come in order of precedence.

        A waiting sequence is admitted at its turn. If it does not fit, none after it is admitted.
        """


class ArrivalOrder:
    """First come, first served."""

    def precedence(self, sequence: Sequence) -> float:
        return sequence.arrival

    def prefill_queue(
        self, admitted: list[Sequence], waiting: list[Sequence]
    ) -> Iterable[Sequence]:
        return admitted + waiting
