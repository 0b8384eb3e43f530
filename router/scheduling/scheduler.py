"""Decides what each step runs: a pure state machine, with no socket, clock, text or tensor in it.

Invariants:
- A sequence is only ever preempted for one that the policy puts before it, and any sequence fits a
  pool alone, so the first always advances and none starves.
- A result counts only under the allocation that it was planned with. Any other is an over-run.
- A restart of the ranks is a preemption of everything, with an empty cache.
- When blocks run short, drafts go first, then run-ahead, and only then is a sequence preempted.
"""

from bisect import insort
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from paceline.proto.control_pb2 import Limits
from paceline.proto.protocol.step_rows import MOST_SCORED_ROWS, most_picked_rows
from paceline.proto.protocol.tokens import admission_ids
from paceline.proto.wire_pb2 import Admission, Outcome, Plan, Result, Work
from paceline.router.cache.allocation import Allocation
from paceline.router.scheduling.allocator import Allocator
from paceline.router.scheduling.pacer import Pacer
from paceline.router.scheduling.policy import Policy
from paceline.router.scheduling.sequence import Sequence

_BY_PRECEDENCE = attrgetter("precedence", "arrival")
_TOKENS_TO_FLOW = 4


@dataclass
class _PlannedSpan:
    """One sequence's part in a plan."""

    sequence: Sequence
    allocation: Allocation
    prefill_rows: int
    work: Work = field(default_factory=Work)

    @property
    def fewest(self) -> int:
        return self.prefill_rows or 1


@dataclass
class Totals:
    """Since the router started, for the metrics."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    over_runs: int = 0
    suspended: int = 0
    widths: Counter[int] = field(default_factory=Counter)  # verifies, by width
    accepted: Counter[int] = field(default_factory=Counter)  # those with drafts, by accepted


class Scheduler:
    """`plan` makes the next step, and `settle` takes each step's result, in the same order."""

    def __init__(
        self,
        limits: Limits,
        policy: Policy,
        *,
        prefix_cache: bool,
        run_ahead: bool,
        pace_prefill: bool = False,
    ) -> None:
        self.allocator = Allocator(limits, prefix_cache)
        self.waiting: list[Sequence] = []  # both in order of precedence
        self.running: list[Sequence] = []
        self.totals = Totals()
        self._limits, self._policy = limits, policy
        self._pacer = Pacer(limits.least_chunk_rows) if pace_prefill else None
        self._depth = 2 if run_ahead else 1
        self._in_flight: deque[list[_PlannedSpan]] = deque()
        self._releases: list[int] = []
        self._arrivals, self._steps = count(), count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        sequence.precedence = self._policy.precedence(sequence)
        insort(self.waiting, sequence, key=_BY_PRECEDENCE)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. Safe to call twice."""
        if sequence.allocation:
            self.allocator.close(sequence.allocation)
            self._releases.append(sequence.allocation.slot)
            self.running.remove(sequence)
            sequence.allocation = None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def lose_ranks(self) -> list[Sequence]:
        """Drops the plans in flight and all that the ranks held. Returns who was running."""
        stopped = list(self.running)
        for sequence in stopped:
            self._preempt(sequence)
        self._in_flight.clear()
        self._releases, self._steps = [], count()
        self.allocator.empty_caches()
        return stopped

    def plan(self) -> Plan | None:
        """The next step, or None until a result or an arrival changes something."""
        if len(self._in_flight) == self._depth:
            return None
        decoding, short_homes = self._continue_running()
        chunks, admissions = self._prefill(self._prefill_budget(decoding), short_homes)
        if not (spans := decoding + chunks):
            return None
        self._in_flight.append(spans)
        budget = self._limits.max_num_batched_tokens - sum(span.fewest for span in spans)
        budget = min(budget, most_picked_rows(self._limits) - len(spans))
        for span in spans:
            self._write_work(span, 0 if span.allocation.home in short_homes else budget)
        releases, self._releases = self._releases, []
        return Plan(
            step=next(self._steps),
            releases=releases,
            admissions=admissions,
            work=[span.work for span in spans],
            draft_budget=budget,
        )

    def settle(self, result: Result) -> dict[Sequence, int]:
        """Commits the oldest result. Returns how many tokens each sequence with news gained."""
        outcomes = {outcome.epoch: outcome for outcome in result.outcomes}
        changed = {}
        spans, timings = self._in_flight.popleft(), result.timings
        if self._pacer and result.outcomes:
            rows = [span.prefill_rows for span in spans]
            drafts = sum(outcome.drafted for outcome in result.outcomes)
            self._pacer.observe(rows.count(0), sum(rows), drafts, timings.forward + timings.pick)
        for span in spans:
            outcome = outcomes.get(span.allocation.epoch)
            span.allocation.fewest_ahead -= span.fewest
            self.allocator.settle(span.allocation, span.work, ran=outcome is not None)
            if self._is_over_run(span):
                self.totals.over_runs += 1
            elif outcome:
                kept = self._commit(span.sequence, span.allocation, outcome)
                if outcome.tokens or outcome.error:
                    changed[span.sequence] = kept
        return changed

    @staticmethod
    def _is_over_run(span: _PlannedSpan) -> bool:
        return span.sequence.allocation is not span.allocation

    def _continue_running(self) -> tuple[list[_PlannedSpan], set[int]]:
        """A row for each decoding sequence. Also returns the homes that ran short of blocks."""
        spans, short_homes = [], set()
        for sequence in list(self.running):
            allocation = sequence.allocation
            if allocation is None or allocation.prefill_left:
                continue
            rows = allocation.fewest + 1
            if rows > sequence.max_rows:
                continue  # sure to end by length in a plan in flight
            if self.allocator.grow(allocation, rows) < rows:
                short_homes.add(allocation.home)
                if not self._make_room(sequence, allocation, rows):
                    continue
            spans.append(_PlannedSpan(sequence, allocation, prefill_rows=0))
        return spans, short_homes

    def _make_room(self, sequence: Sequence, allocation: Allocation, rows: int) -> bool:
        home = allocation.home
        neighbours = [s for s in self.running if s.allocation and s.allocation.home == home]
        for other in neighbours:
            if held := other.allocation:
                self.allocator.roll_back(held, max(held.furthest + 1, held.prefill_end))
        while self.allocator.grow(allocation, rows) < rows:
            victim = neighbours.pop()
            if victim is sequence or allocation.fewest_ahead:
                return False
            self._preempt(victim)
            victim.preemptions += 1
            self.totals.preemptions += 1
        return True

    def _preempt(self, sequence: Sequence) -> None:
        sequence.times.interrupted = True
        self.remove(sequence)
        insort(self.waiting, sequence, key=_BY_PRECEDENCE)

    def _prefilling(self) -> list[Sequence]:
        return [each for each in self.running if each.allocation and each.allocation.prefill_left]

    def _prefill_budget(self, decoding: list[_PlannedSpan]) -> int:
        budget = self._limits.max_num_batched_tokens - len(decoding)
        if self._pacer and decoding and self._should_pace(decoding):
            return min(budget, self._pacer.prefill_rows(len(decoding)))
        return budget

    def _should_pace(self, decoding: list[_PlannedSpan]) -> bool:
        """Not while streams that a restart paused catch up, nor for a burst of short prompts."""
        ahead = self._prefilling() + self.waiting[:1]
        if any(sequence.crashes and sequence.generated for sequence in ahead):
            return False
        if any(len(sequence.tokens) > self._limits.max_num_batched_tokens for sequence in ahead):
            return True
        return any(span.sequence.generated >= _TOKENS_TO_FLOW for span in decoding)

    def _prefill(
        self, budget: int, short_homes: set[int]
    ) -> tuple[list[_PlannedSpan], list[Admission]]:
        chunks, admissions, admitting, scored_left = [], [], True, MOST_SCORED_ROWS
        for sequence in self._policy.prefill_queue(self._prefilling(), list(self.waiting)):
            if not budget:
                break
            room = min(budget, scored_left) if sequence.needs_scores else budget
            admitting &= bool(room or sequence.allocation)
            if admitting and not sequence.allocation:
                if admission := self._admit(sequence, short_homes):
                    admissions.append(admission)
                else:
                    admitting = False  # or smaller sequences could keep it out for ever
            if sequence.allocation and room:
                rows = sequence.allocation.next_chunk(room)
                scored_left -= rows * sequence.needs_scores
                chunks.append(_PlannedSpan(sequence, sequence.allocation, rows))
                budget -= rows
        return chunks, admissions

    def _admit(self, sequence: Sequence, short_homes: set[int]) -> Admission | None:
        loads = {home: 0 for home in range(self._limits.ranks) if home not in short_homes}
        for other in self.running:
            if other.allocation and other.allocation.home in loads:
                loads[other.allocation.home] += len(other.tokens)
        allocation = sequence.allocation = self.allocator.open(sequence, loads)
        if allocation is None:
            return None
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_BY_PRECEDENCE)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = allocation.rows
            self.totals.prompt_tokens += len(sequence.tokens)
            self.totals.cached_tokens += allocation.rows
        return Admission(
            slot=allocation.slot,
            epoch=allocation.epoch,
            home=allocation.home,
            tokens=admission_ids(sequence.tokens, sequence.request.parameters),
            cached_rows=allocation.rows,
            parameters=sequence.request.parameters,
            scored_rows=sequence.scored_rows,
        )

    def _write_work(self, span: _PlannedSpan, draft_budget: int) -> None:
        sequence, allocation, work = span.sequence, span.allocation, span.work
        row_limit = allocation.prefill_end
        if not span.prefill_rows:
            drafts = min(sequence.request.options.max_drafts, draft_budget)
            wanted = min(allocation.furthest + 1 + drafts, sequence.max_rows)
            row_limit = self.allocator.grow(allocation, wanted)
        allocation.fewest_ahead += span.fewest
        allocation.row_limit = row_limit
        work.slot, work.prefill_rows, work.row_limit = allocation.slot, span.prefill_rows, row_limit
        self.allocator.prepare(allocation, work)

    def _commit(self, sequence: Sequence, allocation: Allocation, outcome: Outcome) -> int:
        if allocation.rows >= allocation.prefill_end:
            self.totals.widths[1 + outcome.drafted] += 1
        allocation.rows += outcome.committed_rows
        kept, ended = sequence.output.commit(outcome)
        sequence.tokens += kept
        sequence.scored_rows += len(outcome.prompt_logprobs)
        if outcome.drafted:
            accepted = max(len(kept) - 1, 0)
            sequence.drafted += outcome.drafted
            sequence.accepted[accepted] += 1
            self.totals.accepted[accepted] += 1
        self.totals.suspended += outcome.suspended
        self.totals.generated_tokens += len(kept)
        self.allocator.publish(sequence, allocation)
        if ended:
            self.remove(sequence)
        return len(kept)
