"""Decides what each step runs: a pure state machine, with no socket, clock or tensor in it.

Invariants:
- Earlier arrivals come first. A sequence is only ever preempted for an earlier one, and any
  sequence fits a pool alone, so the earliest always advances and none starves.
- A result counts only under the lease that it was launched with. Any other is an over-run.
- A restart of the ranks is a preemption of everything, with an empty cache.
- When blocks run short, drafts go first, then run-ahead, and only then is a sequence preempted.
"""

from bisect import insort
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from paceline.proto.control_pb2 import Limits
from paceline.proto.protocol.tokens import pack, unpack
from paceline.proto.wire_pb2 import Admission, BlockChange, Outcome, Plan, Result, Work
from paceline.router.scheduling.leases import Leases
from paceline.router.scheduling.pacer import Pacer
from paceline.router.scheduling.sequence import Lease, Sequence

_BY_ARRIVAL = attrgetter("arrival")
_TOKENS_TO_FLOW = 4


@dataclass
class Launch:
    """One sequence's part in a plan."""

    sequence: Sequence
    lease: Lease
    prefill_rows: int
    snapshot: tuple[int, bytes] | None = None

    @property
    def fewest(self) -> int:
        return self.prefill_rows or 1


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    over_runs: int = 0
    suspended: int = 0
    widths: Counter[int] = field(default_factory=Counter)  # verifies, by width
    accepted: Counter[int] = field(default_factory=Counter)  # those with drafts, by accepted


class Scheduler:
    def __init__(
        self, limits: Limits, *, prefix_cache: bool, run_ahead: bool, pace_prefill: bool = False
    ) -> None:
        self._pacer = Pacer() if pace_prefill else None
        self.leases = Leases(limits, prefix_cache)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.totals = Totals()
        self._limits = limits
        self._depth = 2 if run_ahead else 1
        self._in_flight: deque[list[Launch]] = deque()
        self._releases: list[int] = []
        self._arrivals, self._steps = count(), count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. Safe to call twice."""
        if sequence.lease:
            self.leases.close(sequence.lease)
            self._releases.append(sequence.lease.slot)
            self.running.remove(sequence)
            sequence.lease = None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def lose_ranks(self) -> list[Sequence]:
        """Drops the plans in flight and all that the ranks held. Returns who was running."""
        stopped = list(self.running)
        for sequence in stopped:
            self._preempt(sequence)
        self._in_flight.clear()
        self._releases, self._steps = [], count()
        self.leases.empty_pools(self._limits.kv_blocks)
        return stopped

    def plan(self) -> Plan | None:
        """The next step, or None until a result or an arrival changes something."""
        if len(self._in_flight) == self._depth:
            return None
        launches, short_homes = self._continue_running()
        budget = self._prefill(self.running, launches, self._prefill_budget(launches))
        admissions = []
        while budget and self.waiting and (admission := self._admit(short_homes)):
            admissions.append(admission)
            budget = self._prefill([self.waiting.pop(0)], launches, budget)
        if not launches:
            return None
        self._in_flight.append(launches)
        budget = self._limits.max_num_batched_tokens - sum(launch.fewest for launch in launches)
        releases, self._releases = self._releases, []
        return Plan(
            step=next(self._steps),
            releases=releases,
            admissions=admissions,
            work=[self._launch(launch, budget, short_homes) for launch in launches],
            draft_budget=budget,
        )

    def settle(self, result: Result) -> dict[Sequence, int]:
        """Commits the oldest result. Returns how many tokens each sequence with news gained."""
        outcomes = {outcome.epoch: outcome for outcome in result.outcomes}
        changed = {}
        launches, timings = self._in_flight.popleft(), result.timings
        if self._pacer and result.outcomes:
            rows = [launch.prefill_rows for launch in launches]
            drafts = sum(outcome.drafted for outcome in result.outcomes)
            self._pacer.observe(rows.count(0), sum(rows), drafts, timings.forward + timings.pick)
        for launch in launches:
            launch.lease.fewest_ahead -= launch.fewest
            if launch.snapshot:
                taken = launch.lease.epoch in outcomes
                self.leases.snapshots[launch.lease.home].settle(*launch.snapshot, taken=taken)
            if self._is_over_run(launch):
                self.totals.over_runs += 1
            elif outcome := outcomes.get(launch.lease.epoch):
                kept = self._commit(launch.sequence, launch.lease, outcome)
                if outcome.tokens or outcome.error:
                    changed[launch.sequence] = kept
        return changed

    @staticmethod
    def _is_over_run(launch: Launch) -> bool:
        return launch.sequence.lease is not launch.lease

    def _continue_running(self) -> tuple[list[Launch], set[int]]:
        """A row for each decoding sequence. Also returns the homes that ran short of blocks."""
        launches, short_homes = [], set()
        for sequence in list(self.running):
            lease = sequence.lease
            if lease is None or lease.prefill_left:
                continue
            rows = lease.rows + lease.fewest_ahead + 1
            if rows > sequence.max_rows:
                continue  # sure to end by length in a plan in flight
            if not self.leases.grow(lease, rows):
                short_homes.add(lease.home)
                if not self._make_room(sequence, lease, rows):
                    continue
            launches.append(Launch(sequence, lease, prefill_rows=0))
        return launches, short_homes

    def _make_room(self, sequence: Sequence, lease: Lease, rows: int) -> bool:
        neighbours = [s for s in self.running if s.lease and s.lease.home == lease.home]
        for other in neighbours:
            if held := other.lease:
                self.leases.roll_back(held, max(held.furthest + 1, held.prefill_end))
        while not self.leases.grow(lease, rows):
            victim = neighbours.pop()
            if victim is sequence or lease.fewest_ahead:
                return False
            self._preempt(victim)
            self.totals.preemptions += 1
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        insort(self.waiting, sequence, key=_BY_ARRIVAL)

    def _prefill_budget(self, decoding: list[Launch]) -> int:
        budget = self._limits.max_num_batched_tokens - len(decoding)
        if self._pacer and decoding and self._should_pace(decoding):
            return min(budget, self._pacer.prefill_rows(len(decoding)))
        return budget

    def _should_pace(self, decoding: list[Launch]) -> bool:
        """Not while streams that a restart paused catch up, nor for a burst of short prompts."""
        ahead = [s for s in self.running if s.lease and s.lease.prefill_left] + self.waiting[:1]
        if any(sequence.crashes and sequence.reply.length for sequence in ahead):
            return False
        if any(len(sequence.tokens) > self._limits.max_num_batched_tokens for sequence in ahead):
            return True
        return any(each.sequence.reply.length >= _TOKENS_TO_FLOW for each in decoding)

    @staticmethod
    def _prefill(sequences: list[Sequence], launches: list[Launch], budget: int) -> int:
        for sequence in sequences:
            if sequence.lease and (rows := sequence.lease.next_chunk(budget)):
                launches.append(Launch(sequence, sequence.lease, rows))
                budget -= rows
        return budget

    def _admit(self, short_homes: set[int]) -> Admission | None:
        """Gives the first waiting sequence a lease, if there is room. Nothing overtakes it."""
        sequence = self.waiting[0]
        loads = {home: 0 for home in range(self._limits.ranks) if home not in short_homes}
        for other in self.running:
            if other.lease and other.lease.home in loads:
                loads[other.lease.home] += len(other.tokens)
        lease = sequence.lease = self.leases.open(sequence, loads)
        if lease is None:
            return None
        insort(self.running, sequence, key=_BY_ARRIVAL)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = lease.rows
            self.totals.prompt_tokens += len(sequence.tokens)
            self.totals.cached_tokens += lease.rows
        return Admission(
            slot=lease.slot,
            epoch=lease.epoch,
            home=lease.home,
            tokens=unpack(sequence.tokens, sequence.request.codebooks),
            cached_rows=lease.rows,
            parameters=sequence.request.parameters,
            scored_rows=sequence.scored_rows,
        )

    def _launch(self, launch: Launch, draft_budget: int, short_homes: set[int]) -> Work:
        sequence, lease = launch.sequence, launch.lease
        row_limit = lease.prefill_end
        if not launch.prefill_rows:
            drafts = 0 if lease.home in short_homes else sequence.request.options.max_drafts
            row_limit = min(lease.furthest + 1 + min(drafts, draft_budget), sequence.max_rows)
            self.leases.grow(lease, row_limit)
            row_limit = min(row_limit, self.leases.reserved_rows(lease))
        lease.fewest_ahead += launch.fewest
        lease.row_limit = row_limit
        work = Work(slot=lease.slot, prefill_rows=launch.prefill_rows, row_limit=row_limit)
        if lease.restore is not None:
            work.restore, lease.restore = lease.restore, None
        if launch.prefill_rows:
            end = lease.rows + lease.fewest_ahead
            launch.snapshot = self.leases.reserve_snapshot(sequence, lease, end)
        if launch.snapshot:
            work.snapshot = launch.snapshot[0]
        if new_blocks := lease.blocks[lease.blocks_sent :]:
            work.blocks.CopyFrom(
                BlockChange(slot=lease.slot, first=lease.blocks_sent, ids=new_blocks)
            )
            lease.blocks_sent = len(lease.blocks)
        return work

    def _commit(self, sequence: Sequence, lease: Lease, outcome: Outcome) -> int:
        if lease.rows >= lease.prefill_end:
            self.totals.widths[1 + outcome.drafted] += 1
        lease.rows += outcome.committed_rows
        kept = sequence.reply.commit(outcome)
        sequence.tokens += pack(outcome.tokens, sequence.request.codebooks)[:kept]
        if outcome.drafted:
            accepted = max(kept - 1, 0)
            sequence.drafted += outcome.drafted
            sequence.accepted[accepted] += 1
            self.totals.accepted[accepted] += 1
        self.totals.suspended += outcome.suspended
        self.totals.generated_tokens += kept
        self.leases.publish(sequence, lease)
        if sequence.reply.ended:
            self.remove(sequence)
        return kept
