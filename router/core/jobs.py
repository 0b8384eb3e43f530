"""The requests that the core holds, and the limits on how many may wait.

A *job* is one prompt with its choices, each of which is a sequence. A *party* is the jobs that came
in one request. The limits are --max-waiting, --max-waiting-tokens, and vLLM's two like them.

Invariant: a new request counts in full. One that not even an empty queue could hold is invalid,
and so is never told to retry.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.proto.control_pb2 import Limits
from paceline.proto.frontend_pb2 import News, NewWeights, Statistics, Stopped
from paceline.router import messages
from paceline.router.core.scheduling.output_stage import output_stage_for
from paceline.router.core.scheduling.scheduler import Scheduler
from paceline.router.core.scheduling.sequence import Sequence
from paceline.router.errors import InvalidRequest, Overloaded, RequestError
from paceline.router.link import Peer
from paceline.router.request import Request
from paceline.router.updates import Ending, TokenUpdate


class Route(NamedTuple):
    """Where a job's news goes."""

    peer: Peer[News]
    frontend: int
    first_stream: int


@dataclass(eq=False)
class Party:
    """The jobs of one request, which share a step's rows as one. All are seated before any runs."""

    choices: int
    prompt_tokens: int = 0  # Each choice has a copy of its prompt.
    jobs: list["Job"] = field(default_factory=list)


class Job:
    """One prompt's sequences, from when they take places in the queue until their reader leaves."""

    def __init__(
        self,
        choices: list[Request],
        party: Party,
        route: Route,
        scheduler: Scheduler,
        wakeup: asyncio.Event,
    ) -> None:
        self.number = route.first_stream
        self.sequences = [
            Sequence(
                each,
                output_stage_for(each),
                party,
                frontend=route.frontend,
                stream=route.first_stream + messages.STREAM_STEP * each.choice,
            )
            for each in choices
        ]
        self.is_live = False  # It has been started, and not stopped.
        self.unfinished = 0  # So many choices have started, and their frontend awaits their end.
        self._frontend, self._scheduler, self._wakeup = route.peer, scheduler, wakeup
        self._fingerprint = ""  # These are the latest weights that its frontend knows of.
        # The others start once the first has put the prompt in the prefix cache.
        self._held = self.sequences[1:]

    @property
    def is_open(self) -> bool:
        """Says whether more tokens may come."""
        return self.is_live and not all(each.output.ended for each in self.sequences)

    def statistics(self) -> list[Statistics]:
        return [_statistics_of(each) for each in self.sequences]

    def start(self, arrived: float, fingerprint: str) -> None:
        self._fingerprint, self.is_live, self.unfinished = fingerprint, True, len(self.sequences)
        now = time.monotonic()
        for sequence in self.sequences:
            sequence.times.note_queued(arrived, now)
        self._enqueue(self.sequences[:1])

    def deliver(self, sequence: Sequence, update: TokenUpdate) -> None:
        news = News()
        message = news.update
        message.stream = sequence.stream
        message.statistics.CopyFrom(_statistics_of(sequence))
        messages.write_update(update, sequence.request.parameters.codebooks, message)
        self._frontend.take(news)
        if self._held:
            self._enqueue(self._held)
            self._held = []

    def finish(self, choice: int, length: int, ending: Ending) -> None:
        """Takes the frontend's word for a choice's end, however far the sequence has gone."""
        sequence = self.sequences[choice]
        if sequence.output.ending is not ending or sequence.generated != length:
            self._scheduler.trim(sequence, length, ending)
            self._wakeup.set()
        if ending is not Ending.ERROR:
            self.unfinished -= 1

    def stop(self) -> None:
        """Frees all its sequences, and tells nobody. It is safe to call twice."""
        if not self.is_live:
            return
        self.is_live, self._held = False, []
        for sequence in self.sequences:
            if not sequence.output.ended:
                self._scheduler.remove(sequence)
                self._wakeup.set()

    def abort(self) -> None:
        """Ends every choice with the tokens that it has."""
        self._stop_with(Stopped())

    def fail(self, error: RequestError) -> None:
        self._stop_with(Stopped(error=messages.write_error(error)))

    def change_weights(self, fingerprint: str) -> None:
        """Says that all further tokens are of these weights. No sequence may be running."""
        if fingerprint == self._fingerprint:
            return
        self._fingerprint = fingerprint
        for sequence in self.sequences:
            if not sequence.generated:
                sequence.forget_scores()
        self._frontend.take(
            News(new_weights=NewWeights(prompt=self.number, fingerprint=fingerprint))
        )

    def _stop_with(self, stopped: Stopped) -> None:
        self.stop()
        stopped.prompt = self.number
        stopped.statistics.extend(self.statistics())
        self._frontend.take(News(stopped=stopped))

    def _enqueue(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._scheduler.add(sequence)
        self._wakeup.set()


def _statistics_of(sequence: Sequence) -> Statistics:
    cached_tokens = sequence.cached_tokens or 0
    return messages.write_statistics(sequence.times, cached_tokens, sequence.preemptions)


class WaitingRoom:
    """Holds every job, and refuses those for which there is no place."""

    def __init__(self, limits: Limits, scheduler: Scheduler, wakeup: asyncio.Event) -> None:
        self.open_choices = 0  # Each counts from its arrival until its reader leaves.
        self.job_of: dict[Sequence, Job] = {}
        self._limits, self._scheduler, self._wakeup = limits, scheduler, wakeup
        self._parties: dict[Party, None] = {}
        self._seated_tokens = 0  # This is a total, without the prompts that left unstarted.

    @property
    def live_jobs(self) -> list[Job]:
        return [job for party in self._parties for job in party.jobs if job.is_live]

    @property
    def open_jobs(self) -> list[Job]:
        return [job for job in self.live_jobs if job.is_open]

    @property
    def tokens(self) -> int:
        """Counts the prompt tokens of all the sequences that have yet to start."""
        return self._seated_tokens - self._scheduler.totals.prompt_tokens

    def open_party(self, choices: int) -> Party:
        """Holds places for one request, until `close_party`."""
        self._check_choices(choices)
        if (full := self._limits.full_backlog_tokens) and (waiting := self.tokens) >= full:
            raise Overloaded(
                f"{waiting} prompt tokens are waiting already, where the limit is {full} "
                "(--max-num-queued-tokens); retry later"
            )
        party = Party(choices)
        self._parties[party] = None
        self.open_choices += choices
        return party

    def close_party(self, party: Party) -> None:
        self.open_choices -= party.choices
        del self._parties[party]
        for job in party.jobs:
            job.stop()
            for sequence in job.sequences:
                del self.job_of[sequence]
                if sequence.cached_tokens is None:  # It was never admitted.
                    self._seated_tokens -= len(sequence.request.prompt)
        party.jobs.clear()  # Its sequences point back at it, and would wait for the collector.

    def seat(self, party: Party, choices: list[Request], route: Route) -> Job:
        """Adds one prompt's job to a party, if its tokens may wait."""
        most = self._limits.max_waiting_tokens
        new = sum(len(each.prompt) for each in choices)
        if (own := party.prompt_tokens + new) > most:
            raise InvalidRequest(
                f"the prompts times n have at least {own} tokens, but only {most} may wait "
                "(--max-waiting-tokens)"
            )
        if (waiting := self.tokens + new) > most:
            raise Overloaded(
                f"{waiting - own} prompt tokens are waiting already, and {own} more would pass "
                f"{most} (--max-waiting-tokens); retry later"
            )
        job = Job(choices, party, route, self._scheduler, self._wakeup)
        party.jobs.append(job)
        party.prompt_tokens = own
        self._seated_tokens += new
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
        if self.open_choices + choices <= most:
            return
        # A reply that has ended waits too, if its client has yet to read it.
        waiting = self.open_choices - self._scheduler.count_past_the_queue()
        if waiting + choices > most:
            raise Overloaded(
                f"{waiting} requests are waiting already, and {choices} more would pass {most} "
                "(--max-waiting); retry later"
            )
