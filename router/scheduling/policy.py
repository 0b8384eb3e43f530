"""Who goes first. An order changes when tokens come, never which."""

from typing import Protocol

from paceline.router.scheduling.sequence import Sequence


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
