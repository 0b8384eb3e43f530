"""The requests that the core holds, and the limits on how many may wait.

A *job* is one prompt with its choices, each of which is a sequence. A *party* is the jobs that came
in one request. The limits are --max-waiting, --max-waiting-tokens, and vLLM's two like them.

Invariant: a new request counts in full. One that not even an empty queue could hold is invalid,
and so is never told to retry.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from paceline.proto.control_pb2 import Limits
from paceline.router.core.scheduling.output_stage import output_stage_for
from paceline.router.core.scheduling.scheduler import Scheduler
from paceline.router.core.scheduling.sequence import Sequence
from paceline.router.errors import InvalidRequest, Overloaded, RequestError
from paceline.router.request import Request
from paceline.router.updates import Ending, Listener, TokenUpdate


@dataclass(eq=False)
class Party:
    """The jobs of one request, which share a step's rows as one."""

    jobs: list["Job"] = field(default_factory=list)

    @property
    def unstarted_tokens(self) -> int:
        """Each choice has a copy of its prompt."""
        sequences = (sequence for job in self.jobs for sequence in job.sequences)
        return sum(len(each.tokens) for each in sequences if not each.times.admitted)


class Job:
    """One prompt's sequences, from when they take places in the queue until their reader leaves."""

    def __init__(
        self, choices: list[Request], party: Party, scheduler: Scheduler, wakeup: asyncio.Event
    ) -> None:
        self.sequences = [Sequence(each, output_stage_for(each), party) for each in choices]
        self.is_live = False  # It has been started, and not stopped.
        self._scheduler, self._wakeup = scheduler, wakeup
        self._listener: Listener | None = None
        self._fingerprint = ""  # These are the latest weights that its listener knows of.
        # The others start once the first has put the prompt in the prefix cache.
        self._held = self.sequences[1:]

    @property
    def is_open(self) -> bool:
        """Whether more tokens may come."""
        return self.is_live and not all(each.output.ended for each in self.sequences)

    def start(self, listener: Listener, arrived: float, fingerprint: str) -> None:
        self._listener, self._fingerprint, self.is_live = listener, fingerprint, True
        now = time.monotonic()
        for sequence in self.sequences:
            sequence.times.note_queued(arrived, now)
        self._enqueue(self.sequences[:1])

    def deliver(self, update: TokenUpdate) -> None:
        assert self._listener
        self._listener.on_update(update)
        if self._held:
            self._enqueue(self._held)
            self._held = []

    def trim(self, choice: int, length: int, ending: Ending) -> None:
        self._scheduler.trim(self.sequences[choice], length, ending)
        self._wakeup.set()

    def stop(self) -> None:
        """Frees all its sequences, and tells nobody. It is safe to call twice."""
        self.is_live, self._held = False, []
        for sequence in self.sequences:
            self._scheduler.remove(sequence)
        self._wakeup.set()

    def release(self) -> None:
        """Stops for good. It drops the listener, which holds it, so that both are freed at once."""
        if self.is_live:
            self.stop()
        self._listener = None

    def abort(self) -> None:
        assert self._listener
        self.stop()
        self._listener.on_abort()

    def fail(self, error: RequestError) -> None:
        assert self._listener
        self.stop()
        self._listener.on_error(error)

    def change_weights(self, fingerprint: str) -> None:
        """Says that all further tokens are of these weights. No sequence may be running."""
        assert self._listener
        if fingerprint == self._fingerprint:
            return
        self._fingerprint = fingerprint
        for sequence in self.sequences:
            if not sequence.generated:
                sequence.forget_scores()
        self._listener.on_new_weights(fingerprint)

    def _enqueue(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._scheduler.add(sequence)
        self._wakeup.set()


class WaitingRoom:
    """Holds every job, and refuses those for which there is no place."""

    def __init__(self, limits: Limits, scheduler: Scheduler, wakeup: asyncio.Event) -> None:
        self.open_choices = 0  # Each counts from its arrival until its reader leaves.
        self.job_of: dict[Sequence, Job] = {}
        self._limits, self._scheduler, self._wakeup = limits, scheduler, wakeup
        self._parties: dict[Party, None] = {}

    @property
    def live_jobs(self) -> list[Job]:
        return [job for party in self._parties for job in party.jobs if job.is_live]

    @property
    def open_jobs(self) -> list[Job]:
        return [job for job in self.live_jobs if job.is_open]

    @property
    def tokens(self) -> int:
        """The prompt tokens of all the sequences that have yet to start."""
        return sum(party.unstarted_tokens for party in self._parties)

    @contextmanager
    def party(self, choices: int) -> Iterator[Party]:
        """Holds places for one request. Every way out frees its sequences."""
        self._check_choices(choices)
        if (full := self._limits.full_backlog_tokens) and (waiting := self.tokens) >= full:
            raise Overloaded(
                f"{waiting} prompt tokens are waiting already, where the limit is {full} "
                "(--max-num-queued-tokens); retry later"
            )
        party = Party()
        self._parties[party] = None
        self.open_choices += choices
        try:
            yield party
        finally:
            self.open_choices -= choices
            del self._parties[party]
            for job in party.jobs:
                job.release()
                for sequence in job.sequences:
                    del self.job_of[sequence]
            party.jobs.clear()  # Its sequences point back at it, and would wait for the collector.

    def seat(self, party: Party, choices: list[Request]) -> Job:
        """Adds one prompt's job to a party, if its tokens may wait."""
        most = self._limits.max_waiting_tokens
        new = sum(len(each.prompt) for each in choices)
        if (own := party.unstarted_tokens + new) > most:
            raise InvalidRequest(
                f"the prompts times n have at least {own} tokens, but only {most} may wait "
                "(--max-waiting-tokens)"
            )
        if (waiting := self.tokens + new) > most:
            raise Overloaded(
                f"{waiting - own} prompt tokens are waiting already, and {own} more would pass "
                f"{most} (--max-waiting-tokens); retry later"
            )
        job = Job(choices, party, self._scheduler, self._wakeup)
        party.jobs.append(job)
        self.job_of.update(dict.fromkeys(job.sequences, job))
        return job

    def _check_choices(self, choices: int) -> None:
        most = self._limits.max_waiting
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
        waiting = self.open_choices - self._scheduler.count_past_the_queue()
        if waiting + choices > most:
            raise Overloaded(
                f"{waiting} requests are waiting already, and {choices} more would pass {most} "
                "(--max-waiting); retry later"
            )
