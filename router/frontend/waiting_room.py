"""The limits on what may wait: --max-waiting, --max-waiting-tokens, and vLLM's two like them.

Invariant: a new request counts in full. One that not even an empty queue could hold is invalid,
and so is never told to retry.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from paceline.proto.control_pb2 import Limits
from paceline.router.core.scheduling.scheduler import Scheduler
from paceline.router.errors import InvalidRequest, Overloaded
from paceline.router.frontend.output.generation import Generation


class WaitingRoom:
    def __init__(self, limits: Limits, scheduler: Scheduler) -> None:
        self._limits, self._scheduler = limits, scheduler
        self._parties: dict[int, list[Generation]] = {}
        self.open_choices = 0  # from arrival until their reader leaves

    @contextmanager
    def party(self, choices: int) -> Iterator[list[Generation]]:
        """Holds places for one request. `seat` fills the list."""
        self._check_choices(choices)
        if (full := self._limits.full_backlog_tokens) and (waiting := self.tokens) >= full:
            raise Overloaded(
                f"{waiting} prompt tokens are waiting already, where the limit is {full} "
                "(--max-num-queued-tokens); retry later"
            )
        party: list[Generation] = []
        self._parties[id(party)] = party
        self.open_choices += choices
        try:
            yield party
        finally:
            self.open_choices -= choices
            del self._parties[id(party)]

    def seat(self, party: list[Generation], generation: Generation) -> None:
        party.append(generation)
        most = self._limits.max_waiting_tokens
        if (own := _unstarted_tokens(party)) > most:
            raise InvalidRequest(
                f"the prompts times n have at least {own} tokens, but only {most} may wait "
                "(--max-waiting-tokens)"
            )
        if (waiting := self.tokens) > most:
            raise Overloaded(
                f"{waiting - own} prompt tokens are waiting already, and {own} more would pass "
                f"{most} (--max-waiting-tokens); retry later"
            )

    @property
    def tokens(self) -> int:
        return sum(map(_unstarted_tokens, self._parties.values()))

    def _check_choices(self, choices: int) -> None:
        most, scheduler = self._limits.max_waiting, self._scheduler
        if choices > most:
            raise InvalidRequest(
                f"the prompts times n make {choices} choices, but only {most} may wait "
                "(--max-waiting)"
            )
        if 0 < (most_open := self._limits.max_open_choices) < choices:
            raise InvalidRequest(
                f"the prompts times n make {choices} choices, but only {most_open} may be open "
                "(--max-num-queued-reqs)"
            )
        if 0 < most_open < self.open_choices + choices:
            raise Overloaded(
                f"{self.open_choices} requests are open already, and {choices} more would pass "
                f"{most_open} (--max-num-queued-reqs); retry later"
            )
        # A reply that has ended waits too, if its client has yet to read it.
        # One that a restart paused has had its turn in the queue, and does not.
        waiting = self.open_choices - len(scheduler.running)
        waiting -= sum(each.crashes > 0 for each in scheduler.waiting)
        if waiting + choices > most:
            raise Overloaded(
                f"{waiting} requests are waiting already, and {choices} more would pass {most} "
                "(--max-waiting); retry later"
            )


def _unstarted_tokens(party: list[Generation]) -> int:
    """Each choice has a copy of its prompt."""
    sequences = (sequence for generation in party for sequence in generation.sequences)
    return sum(len(each.tokens) for each in sequences if not each.times.admitted)
