"""Rank 0's loop, which turns each of the router's plans into a step and a result.

A step drafts, sends the workers a verify command, runs the model, samples, commits its rows and
reports. While the device still works on one step, the next may be *fed*: launched on samples that
the host has not read. A fed step has no drafts, since drafting would need those samples.

Invariants:
- Rank 0 alone decides drafts, samples and committed rows.
- All that it knows of a slot can be rebuilt from the slot's tokens.
- A step's committed rows leave before its result, and before the next verify command.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import NoReturn

from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.encoding import most_rows_at_home
from paceline.proto.routed_experts import id_type
from paceline.proto.wire_pb2 import (
    Admission,
    CommittedRows,
    Outcome,
    Plan,
    Result,
    VerifyCommand,
    Work,
)
from paceline.worker.model.routed_experts import RoutingLog
from paceline.worker.parallel.channel import Channel
from paceline.worker.runtime.executor import Executor, Feed, block_changes
from paceline.worker.sampling.rule import PendingSamples, SamplingRule
from paceline.worker.speculation.drafters.drafter import DraftOrder
from paceline.worker.speculation.speculator import Speculator
from paceline.worker.step.slots import Slot, SlotSpan

# With nothing else to run, a step waits this long for a grammar before it asks the router again.
_PATIENCE_SECONDS = 0.01
_SAMPLING = "pick"  # the phase's name in Timings, and so in the metrics
_BY_HOME = attrgetter("home")


@dataclass(slots=True)
class _Step:
    """A step that has been launched, and whose samples the host has not read."""

    command: VerifyCommand
    spans: list[SlotSpan]  # in the command's order
    samples: PendingSamples
    read_expert_choices: Callable[[], list[int]]
    routed_experts: "_PendingRoutedExperts | None"
    may_feed: bool  # the next step may start from its samples on the device
    result: Result


class RankZero:
    """Leads the ranks through each step."""

    def __init__(
        self,
        executor: Executor,
        open_slot: Callable[[Admission], Slot],
        sampler: SamplingRule,
        speculator: Speculator,
        router: Channel,
        workers: Sequence[Channel],
    ) -> None:
        self._executor, self._sampler, self._speculator = executor, sampler, speculator
        self._router, self._workers = router, workers
        self._open_slot = open_slot
        self._slots: dict[int, Slot] = {}

    def run(self) -> NoReturn:
        if load := self._executor.model.expert_load:
            load.start_reading()()  # This discards the warm-up's counts.
        unread: _Step | None = None
        while True:
            if unread and not self._plan_comes_first(unread):
                self._finish(unread)
                unread = None
            plan, result = self._receive()
            if unread and _can_feed(unread, plan):
                unread = self._start_fed(plan, result, unread)
            else:
                if unread:
                    self._finish(unread)
                unread = self._start(plan, result)

    def _plan_comes_first(self, step: _Step) -> bool:
        """Waits for the step's samples, or for a plan that might be fed from them."""
        with _timed(step.result, "forward"):
            while not step.samples.ready():
                if step.may_feed and self._router.has_message():
                    return True
        return False

    def _receive(self) -> tuple[Plan, Result]:
        """Waits for the next plan, and opens its result."""
        started = time.perf_counter()
        plan = self._router.receive(Plan)
        result = Result(step=plan.step)
        # If every slot is new, rank 0 was waiting for clients rather than for the router.
        if len(plan.work) > len(plan.admissions):
            result.timings.wait = time.perf_counter() - started
        return plan, result

    def _start(self, plan: Plan, result: Result) -> _Step:
        """Launches a step from tokens that the host knows."""
        with _timed(result, "draft"):
            self._update_slots(plan)
            prefills, rooms = self._runnable(plan)
            spans = [slot.prefill_span(work) for slot, work in prefills.items()]
            rows = sum(span.prefill_rows for span in spans) + len(rooms)
            budget = plan.draft_budget
            drafts = self._speculator.draft(_draft_orders(rooms, budget), rows, budget)
            spans += [slot.verify_span(drafts.get(slot.number)) for slot in rooms]
            command = self._announce(plan, spans, fed=False)
            may_feed = not (drafts or prefills or self._sampler.bars_feeding(_numbers(rooms)))
        with _timed(result, "forward"):
            logits = self._executor.forward(command)
        return self._sample(command, spans, logits, result, may_feed=may_feed)

    def _start_fed(self, plan: Plan, result: Result, last: _Step) -> _Step:
        """Launches a step from the last one's samples, and only then reads and reports those."""
        result.fed = True
        with _timed(result, "forward"):
            self._speculator.begin(plan)
            self._commit(last, [1] * len(last.spans))  # It had no drafts to reject.
            _, rooms = self._runnable(plan)
            spans = [slot.fed_span() for slot in rooms]
            command = self._announce(plan, spans, fed=True)
            row_of = {span.slot: row for row, span in enumerate(last.spans)}
            rows = [row_of[span.slot] for span in spans]
            logits = self._executor.forward(command, Feed(last.samples.tokens, rows))
        with _timed(last.result, _SAMPLING):
            self._read_samples(last)
        self._report(last)
        with _timed(result, "draft"):
            # It is too late for this step to have drafts. If it would have, the next is not fed.
            going_on = {slot: room for slot, room in rooms.items() if not slot.stopped}
            orders = _draft_orders(going_on, plan.draft_budget)
            may_feed = not self._speculator.would_draft(orders, len(going_on), plan.draft_budget)
        return self._sample(command, spans, logits, result, may_feed=may_feed)

    def _finish(self, step: _Step) -> None:
        with _timed(step.result, _SAMPLING):
            self._commit(step, self._read_samples(step))
        self._report(step)

    def _update_slots(self, plan: Plan) -> None:
        self._speculator.begin(plan)
        for number in plan.releases:
            del self._slots[number]
            self._sampler.release(number)
        for admission in plan.admissions:
            self._slots[admission.slot] = slot = self._open_slot(admission)
            self._speculator.admit(admission, slot.tokens)
            self._sampler.admit(admission)

    def _runnable(self, plan: Plan) -> tuple[dict[Slot, Work], dict[Slot, int]]:
        """Returns the prefill chunks that can run, and the rows that each verify has room for.

        The router asks again for whatever is left out.
        """
        prefills, rooms = {}, {}
        for work in plan.work:
            slot = self._slots[work.slot]
            if (room := slot.room(work)) <= 0:
                continue
            if work.prefill_rows:
                prefills[slot] = work
            else:
                rooms[slot] = room
        for number in self._sampler.unready(_numbers(rooms), 0 if prefills else _PATIENCE_SECONDS):
            del rooms[self._slots[number]]
        return prefills, rooms

    def _announce(self, plan: Plan, spans: list[SlotSpan], *, fed: bool) -> VerifyCommand:
        """Sorts the spans by home, and sends the workers their verify command."""
        if self._workers:
            spans.sort(key=_BY_HOME)
        command = VerifyCommand(
            step=plan.step,
            releases=plan.releases,
            blocks=block_changes(plan),
            spans=[span.message for span in spans],
            fed=fed,
            ids_per_token=self._executor.model.spec.ids_per_token,
        )
        if self._executor.graphs and spans:
            command.bucket = self._executor.graphs.bucket_for(most_rows_at_home(command))
        self._tell_workers(command)
        return command

    def _sample(
        self,
        command: VerifyCommand,
        spans: list[SlotSpan],
        logits: Tensor,
        result: Result,
        *,
        may_feed: bool,
    ) -> _Step:
        """Launches all that is read from a pass. The step keeps no logits, which are large."""
        model = self._executor.model
        read_choices = model.expert_load.start_reading() if model.expert_load else list
        routed_experts = None
        if model.routing_log:
            wanted = [i for i, s in enumerate(spans) if self._slots[s.slot].wants_routed_experts]
            if wanted:
                routed_experts = _PendingRoutedExperts(
                    model.backend, model.routing_log, command, wanted
                )
        with _timed(result, _SAMPLING):
            samples = self._sampler.launch(logits, [span.order for span in spans])
        return _Step(command, spans, samples, read_choices, routed_experts, may_feed, result)

    def _read_samples(self, step: _Step) -> list[int]:
        """Gives the slots and the result their tokens, and returns each span's committed rows."""
        counts, committed_rows = self._speculator.counts, []
        outcomes = step.samples.commit()
        for span, outcome in zip(step.spans, outcomes, strict=True):
            slot, tokens = self._slots[span.slot], outcome.tokens[:]
            added = slot.extend(tokens)
            if outcome.error or outcome.complete:
                slot.stop()
            # A chunk stays whole, and a verify keeps its anchor even if sampling failed.
            committed_rows.append(rows := span.prefill_rows or added or 1)
            outcome.epoch, outcome.committed_rows = slot.epoch, rows
            if span.drafted:
                outcome.drafted = span.drafted
            if slot.max_drafts:
                counts.settle(span.slot, tokens, span.drafted)
                outcome.suspended = counts.is_suspended(span.slot)
        if step.routed_experts:
            step.routed_experts.add_to(outcomes)
        step.result.outcomes.extend(outcomes)
        return committed_rows

    def _commit(self, step: _Step, committed_rows: list[int]) -> None:
        """Tells every rank, and the slots, which of the step's rows stay in the cache."""
        message = CommittedRows(step=step.command.step, committed_rows=committed_rows)
        self._tell_workers(message)
        self._executor.commit(step.command, message)
        for span, rows in zip(step.spans, committed_rows, strict=True):
            self._slots[span.slot].commit(rows)

    def _report(self, step: _Step) -> None:
        """Sends the router the result, and tells the draft controller what the step cost."""
        step.result.expert_choices.extend(step.read_expert_choices())
        self._router.send(step.result)
        rows = prefill_rows = 0
        for span in step.spans:
            rows += span.prefill_rows or 1 + span.drafted
            prefill_rows += span.prefill_rows
        seconds = step.result.timings.forward + step.result.timings.pick
        self._speculator.counts.observe_step(rows, seconds, prefill=prefill_rows > 0)

    def _tell_workers(self, message: VerifyCommand | CommittedRows) -> None:
        if self._workers:
            self._workers[0].send_to_all(message, self._workers[1:])


class _PendingRoutedExperts:
    """Some spans' routed experts, on their way from the device. Only `add_to` waits for them."""

    def __init__(
        self, backend: Backend, log: RoutingLog, command: VerifyCommand, wanted: Sequence[int]
    ) -> None:
        self._command, self._wanted, self._id_type = command, wanted, id_type(log.shape)
        rows = list(_rows_of_spans(command))
        # They are copied, since a fed step's pass overwrites the log before they are read.
        self._download = backend.download([log.rows[rows[index]].clone() for index in wanted])

    def add_to(self, outcomes: Sequence[Outcome]) -> None:
        """Adds the experts of the committed rows, which leaves out rejected drafts."""
        for index, rows in zip(self._wanted, self._download.get(), strict=True):
            outcome = outcomes[index]
            outcome.routed_from = self._command.spans[index].position
            outcome.routed_experts = rows[: outcome.committed_rows].astype(self._id_type).tobytes()


def _rows_of_spans(command: VerifyCommand) -> Iterator[slice]:
    """Yields each span's place among all the ranks' rows, where a bucket pads each rank's."""
    start = 0
    for span in command.spans:
        start = max(start, span.home * command.bucket)
        yield slice(start, start + span.width)
        start += span.width


def _can_feed(last: _Step, plan: Plan) -> bool:
    """Says whether the plan only continues slots of the last step."""
    slots = {span.slot for span in last.spans}
    continues = all(work.slot in slots and not work.prefill_rows for work in plan.work)
    return continues and not plan.releases


def _numbers(rooms: Mapping[Slot, int]) -> list[int]:
    return [slot.number for slot in rooms]


def _draft_orders(rooms: Mapping[Slot, int], budget: int) -> list[DraftOrder]:
    return [
        DraftOrder(slot.number, slot.tokens, limit)
        for slot, room in rooms.items()
        if slot.max_drafts and (limit := min(slot.max_drafts, room - 1, budget)) > 0
    ]


@contextmanager
def _timed(result: Result, phase: str) -> Iterator[None]:
    started, timings = time.perf_counter(), result.timings
    yield
    setattr(timings, phase, getattr(timings, phase) + time.perf_counter() - started)
