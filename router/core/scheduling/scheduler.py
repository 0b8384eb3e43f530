"""Decides what each step runs: a pure state machine, with no socket, clock, text or tensor in it.

Invariants:
- A sequence is only ever preempted for one whose place is before its own, and any sequence fits a
  pool alone, so the first always advances and none starves.
- A result counts only under the allocation that it was planned with. Any other is an over-run.
- A restart of the ranks is a preemption of everything, with an empty cache.
- When blocks run short, drafts go first, then run-ahead, and only then is a sequence preempted.
"""

from bisect import insort
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from operator import attrgetter

from paceline.proto.control_pb2 import Limits
from paceline.proto.limits import MOST_SCORED_ROWS, most_sampled_rows
from paceline.proto.wire_pb2 import Admission, Outcome, Plan, Result, Work
from paceline.router.core.cache.allocation import Allocation
from paceline.router.core.scheduling.allocator import Allocator
from paceline.router.core.scheduling.pacing import ChunkSizes, Shares, TimedShares
from paceline.router.core.scheduling.policy import Ageing, Overtaking, Policy
from paceline.router.core.scheduling.quarantine import Quarantine
from paceline.router.core.scheduling.sequence import Sequence
from paceline.router.updates import Ending, Load, TokenUpdate

_BY_PLACE = attrgetter("place")


class Halt(Enum):
    """A reason to plan no step. Each is lifted on its own."""

    PAUSE = auto()
    CACHE_RESET = auto()
    RELOAD = auto()


@dataclass(slots=True)
class _PlannedSpan:
    """One sequence's part in a plan."""

    sequence: Sequence
    allocation: Allocation
    prefill_rows: int = 0
    fewest: int = 1  # It adds at least so many rows.
    work: Work = field(init=False)  # This is its entry in the plan, once that is written.


@dataclass
class Totals:
    """What the scheduler has counted since the router started."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    over_runs: int = 0
    suspended: int = 0
    widths: Counter[int] = field(default_factory=Counter)  # It counts verifies by their width.
    # It counts the verifies with drafts, by how many they accepted.
    accepted: Counter[int] = field(default_factory=Counter)


class Scheduler:
    """`plan` makes the next step, and `settle` takes each step's result, in the same order.

    Its public fields are for reading only.
    """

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
        self.waiting: list[Sequence] = []  # Both lists are in order of place.
        self.running: list[Sequence] = []
        self.totals = Totals()
        self._halts: set[Halt] = set()
        self._admissible: set[Sequence] | None = None  # None admits all that wait.
        self._drafters_must_forget = False
        self._limits, self._policy = limits, policy
        self._run_ahead, self._paced = run_ahead, pace_prefill
        self._chunks, self._quarantine = ChunkSizes(limits, pace_prefill), Quarantine()
        # Only where a long prompt is cut short is a whole step slow enough to be noticed.
        is_slow = pace_prefill and limits.chunks.most_rows > 0
        self._shares = TimedShares(limits.chunks) if is_slow else Shares()
        self._overtaking, self._ageing = Overtaking(limits.max_num_batched_tokens), Ageing()
        self._holds_back = False  # The latest plan's chunk was cut short for a newcomer's sake.
        self._in_flight: deque[list[_PlannedSpan]] = deque()
        self._releases: list[int] = []
        self._arrivals, self._steps = count(), count()

    @property
    def is_stepping(self) -> bool:
        return bool(self._in_flight)

    def load(self) -> Load:
        waiting_tokens = sum(len(each.tokens) for each in self.waiting)
        return Load(len(self.running), len(self.waiting), waiting_tokens, self.allocator.usage)

    def count_past_the_queue(self) -> int:
        """Counts the running, and those that a restart paused, which have had their turn."""
        return len(self.running) + sum(1 for each in self.waiting if each.crashes)

    def halt(self, reason: Halt) -> None:
        """Plans no step until this reason, and every other, is lifted."""
        self._halts.add(reason)

    def lift(self, reason: Halt) -> None:
        self._halts.discard(reason)

    def admit_only(self, sequences: Iterable[Sequence]) -> None:
        """Keeps all other sequences waiting, until `admit_all`."""
        self._admissible = set(sequences)

    def admit_all(self) -> None:
        self._admissible = None

    def size_caches(self, kv_blocks: int) -> None:
        """Starts on empty pools of the size that new ranks have. No sequence may be running."""
        self._limits.kv_blocks = kv_blocks
        self.allocator.empty_caches()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        sequence.precedence = sequence.priority = self._policy.priority(sequence)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. It is safe to call twice."""
        self._quarantine.release(sequence)
        if sequence.allocation:
            self._close(sequence, sequence.allocation)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def trim(self, sequence: Sequence, generated: int, ending: Ending) -> None:
        """Ends a sequence after so many tokens, for a reason that only a frontend can see."""
        del sequence.tokens[len(sequence.request.prompt) + generated :]
        sequence.output.end(ending)
        self.remove(sequence)

    def lose_ranks(self) -> list[Sequence]:
        """Drops the plans in flight and all that the ranks held. Returns who was running."""
        spans = (span for plan in self._in_flight for span in plan if not self._is_over_run(span))
        if Halt.RELOAD not in self._halts:
            self._quarantine.blame(dict.fromkeys(span.sequence for span in spans))
        stopped = list(self.running)
        self._in_flight.clear()
        self.reset_caches()
        self._releases, self._steps, self._drafters_must_forget = [], count(), False
        for sequence in stopped:
            sequence.crashes += 1
        return stopped

    def reset_caches(self) -> None:
        """Preempts everything, and keeps nothing to reuse. No plan may be in flight."""
        for sequence in list(self.running):
            self._preempt(sequence)
        self.allocator.empty_caches()
        self._drafters_must_forget = True
        for sequence in self.waiting:
            sequence.uncached_rows = len(sequence.tokens)

    def plan(self) -> Plan | None:
        """Returns the next step, or None until a result or an arrival changes something."""
        if self._halts:
            return None
        suspects = self._quarantine.suspects
        runs_ahead = self._run_ahead and not self._holds_back and not suspects
        if len(self._in_flight) >= (2 if runs_ahead else 1):
            return None
        for _ in range(1 + suspects):
            self._quarantine.next_turn()
            if plan := self._plan_turn():
                return plan
        return None

    def _plan_turn(self) -> Plan | None:
        self._holds_back = False
        decoding, short_homes = self._continue_running()
        chunks, admissions = self._prefill(decoding, short_homes)
        if not (spans := decoding + chunks):
            return None
        self._in_flight.append(spans)
        rows = len(decoding) + sum(span.fewest for span in chunks)
        budget = self._limits.max_num_batched_tokens - rows
        budget = min(budget, most_sampled_rows(self._limits) - len(spans))
        releases, self._releases = self._releases, []
        plan = Plan(
            step=next(self._steps), releases=releases, admissions=admissions, draft_budget=budget
        )
        if self._drafters_must_forget:
            plan.forget, self._drafters_must_forget = True, False
        add_work = plan.work.add
        for span in spans:
            span.work = add_work()
            self._write_work(span, 0 if span.allocation.home in short_homes else budget)
        return plan

    def settle(self, result: Result) -> dict[Sequence, TokenUpdate]:
        """Commits the oldest result, and returns the news of each sequence that has any."""
        outcomes = {outcome.epoch: outcome for outcome in result.outcomes}
        spans, updates = self._in_flight.popleft(), {}
        if self._paced and outcomes:
            self._learn_pace(spans, outcomes, result.timings.forward + result.timings.pick)
        for span in spans:
            allocation = span.allocation
            outcome = outcomes.get(allocation.epoch)
            allocation.fewest_ahead -= span.fewest
            if span.prefill_rows:
                self.allocator.settle(allocation, span.work, ran=outcome is not None)
            if self._is_over_run(span):
                self.totals.over_runs += 1
            elif outcome is None:
                continue
            elif update := self._commit(span.sequence, allocation, outcome):
                updates[span.sequence] = update
        return updates

    def _learn_pace(
        self, spans: list[_PlannedSpan], outcomes: dict[int, Outcome], seconds: float
    ) -> None:
        rows = [span.prefill_rows for span in spans]
        drafts = sum([outcome.drafted for outcome in outcomes.values()])
        self._chunks.pacer.observe(rows.count(0), sum(rows), drafts, seconds)
        ran = (
            (span.sequence, span.prefill_rows or 1 + outcome.drafted)
            for span in spans
            if (outcome := outcomes.get(span.allocation.epoch)) is not None
        )
        self._shares.observe(ran, seconds)

    @staticmethod
    def _is_over_run(span: _PlannedSpan) -> bool:
        return span.sequence.allocation is not span.allocation

    def _continue_running(self) -> tuple[list[_PlannedSpan], set[int]]:
        """Returns a span for each decoding sequence, and the homes that ran short of blocks."""
        spans, short_homes = [], set()
        may_run = self._quarantine.may_run if self._quarantine.suspects else None
        resting = self._shares.begin(self.running)
        for sequence in list(self.running):
            allocation = sequence.allocation
            if allocation is None or sequence in resting or (may_run and not may_run(sequence)):
                continue
            if (rows := allocation.fewest + 1) <= allocation.prefill_end:
                continue
            if rows > sequence.max_rows:
                continue  # It is sure to end by length in a plan in flight.
            if allocation.fewest_ahead and not sequence.output.runs_ahead:
                continue
            if self.allocator.grow(allocation, rows) < rows:
                short_homes.add(allocation.home)
                if not self._make_room(sequence, allocation, rows):
                    continue
            spans.append(_PlannedSpan(sequence, allocation))
            self._shares.note(sequence, 1)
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

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.uncached_rows = len(sequence.tokens)
        if self._overtaking.is_long(sequence):
            sequence.uncached_rows -= self.allocator.cached_rows(sequence)
        insort(self.waiting, sequence, key=_BY_PLACE)

    def _close(self, sequence: Sequence, allocation: Allocation) -> None:
        self.allocator.close(allocation)
        self._releases.append(allocation.slot)
        self.running.remove(sequence)
        sequence.allocation = None

    def _preempt(self, sequence: Sequence) -> None:
        sequence.times.note_interruption()
        assert sequence.allocation
        self._close(sequence, sequence.allocation)
        self._enqueue(sequence)

    def _prompts(self) -> list[Sequence]:
        """Returns those with rows to read, by place. Waiting ones count only if a slot is free."""
        prompts = [s for s in self.running if s.allocation and s.allocation.prefill_left]
        waiting = self.waiting
        if self._admissible is not None:
            waiting = [each for each in waiting if each in self._admissible]
        return sorted(prompts + waiting, key=_BY_PLACE) if self.allocator.free_slots else prompts

    def _prefill(
        self, decoding: list[_PlannedSpan], short_homes: set[int]
    ) -> tuple[list[_PlannedSpan], list[Admission]]:
        if len(decoding) == len(self.running) and not self.waiting:
            return [], []
        prompts, scored_left = self._overtaking.order(self._prompts()), MOST_SCORED_ROWS
        budget = self._chunks.for_all(prompts, [span.sequence for span in decoding])
        chunks: list[_PlannedSpan] = []
        admissions, admitting = [], True
        for sequence in prompts:
            # A long prompt would delay the first tokens of those before it.
            if not budget or (chunks and self._paced and self._overtaking.is_long(sequence)):
                break
            if not self._shares.prompt_rows(sequence, budget):
                continue  # Its own request's other rows are what keeps it out.
            rows = min(budget, scored_left) if sequence.needs_scores else budget
            if not self._quarantine.may_run(sequence):
                rows = 0
            if admitting and not sequence.allocation:
                if rows and (admission := self._admit(sequence, short_homes, prompts)):
                    admissions.append(admission)
                else:
                    admitting = False  # Smaller sequences could otherwise keep it out for ever.
            if rows and sequence.allocation:
                if self._overtaking.is_long(sequence):
                    rows = min(rows, most := self._chunks.for_long(sequence))
                    self._holds_back = most < self._limits.max_num_batched_tokens
                rows = sequence.allocation.next_chunk(self._shares.prompt_rows(sequence, rows) or 1)
                chunks.append(span := _PlannedSpan(sequence, sequence.allocation, rows, rows or 1))
                self._overtaking.note(sequence, span.fewest)
                self._shares.note(sequence, span.fewest)
                budget -= span.fewest
                if sequence.needs_scores:
                    scored_left -= rows
        return chunks, admissions

    def _admit(
        self, sequence: Sequence, short_homes: set[int], prompts: list[Sequence]
    ) -> Admission | None:
        loads = {home: 0 for home in range(self._limits.ranks) if home not in short_homes}
        for other in self.running:
            if other.allocation and other.allocation.home in loads:
                loads[other.allocation.home] += len(other.tokens)
        allocation = sequence.allocation = self.allocator.open(sequence, loads)
        if allocation is None:
            return None
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_BY_PLACE)
        sequence.uncached_rows = len(sequence.tokens) - allocation.rows
        if self._ageing.promote(sequence, prompts):
            self.waiting.sort(key=_BY_PLACE)
            self.running.sort(key=_BY_PLACE)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = allocation.rows
            self.totals.prompt_tokens += len(sequence.tokens)
            self.totals.cached_tokens += allocation.rows
        return Admission(
            slot=allocation.slot,
            epoch=allocation.epoch,
            home=allocation.home,
            tokens=sequence.output.ids_of(sequence.tokens),
            cached_rows=allocation.rows,
            parameters=sequence.request.parameters,
            scored_rows=sequence.scored_rows,
        )

    def _write_work(self, span: _PlannedSpan, draft_budget: int) -> None:
        allocation, work = span.allocation, span.work
        if span.prefill_rows:
            work.prefill_rows, row_limit = span.prefill_rows, allocation.prefill_end
        else:
            width = min(allocation.widest, 1 + self._shares.drafts(span.sequence, draft_budget))
            wanted = min(allocation.furthest + width, span.sequence.max_rows)
            row_limit = self.allocator.grow(allocation, wanted)
        allocation.fewest_ahead += span.fewest
        work.slot = allocation.slot
        work.row_limit = allocation.row_limit = row_limit
        self.allocator.prepare(allocation, work)

    def _commit(
        self, sequence: Sequence, allocation: Allocation, outcome: Outcome
    ) -> TokenUpdate | None:
        if allocation.rows >= allocation.prefill_end:
            self.totals.widths[1 + outcome.drafted] += 1
        else:
            sequence.scored_rows += len(outcome.prompt_logprobs)
        allocation.rows += outcome.committed_rows
        update = sequence.output.commit(outcome)
        tokens = update.tokens if update else ()
        sequence.tokens += tokens
        self._confirm(sequence, allocation, outcome, len(tokens))
        if update:
            update.drafted = outcome.drafted
        return update

    def _confirm(
        self, sequence: Sequence, allocation: Allocation, outcome: Outcome, kept: int
    ) -> None:
        totals, output = self.totals, sequence.output
        if sequence.strikes:
            self._quarantine.note_progress(sequence)
        if outcome.drafted:
            totals.accepted[max(kept - 1, 0)] += 1
        if outcome.suspended:
            totals.suspended += 1
        totals.generated_tokens += kept
        self.allocator.publish(sequence, allocation)
        if output.ending is not None:
            self.remove(sequence)
            return
        self.allocator.advance(allocation)
        if output.known_rows:
            end = min(allocation.rows + output.known_rows, sequence.max_rows)
            allocation.prefill_end = self.allocator.grow(allocation, end)
