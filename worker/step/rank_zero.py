"""Rank 0's loop: Plans in, Results out.

Invariants: rank 0 alone decides drafts, picks and committed rows. All that it knows of a slot
can be rebuilt from the slot's tokens. CommittedRows leave before their Result and the next command.

While the device still works on one step, the next may be *fed*: launched on picks that the host
has not read. It can have no drafts, which would need those picks.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from torch import Tensor

from paceline.proto.encoding import most_rows_at_home
from paceline.proto.wire_pb2 import CommittedRows, Plan, Result, VerifyCommand, Work
from paceline.worker.parallel.channel import Channel
from paceline.worker.runtime.executor import Executor
from paceline.worker.sampling.rule import PendingSamples, SamplingRule
from paceline.worker.speculation.drafters.drafter import DraftOrder
from paceline.worker.speculation.speculator import Speculator
from paceline.worker.step.slots import Slot, SlotSpan, StepRoutedExperts

_PATIENCE_SECONDS = 0.01  # with nothing else to run, before the router may have something

_Verifies = list[tuple[Slot, int]]  # each with the rows that it has room for


@dataclass
class Step:
    plan: Plan
    result: Result
    verify: VerifyCommand = field(init=False)
    spans: list[SlotSpan] = field(init=False)  # as in `verify`
    picks: PendingSamples = field(init=False)
    expert_choices: Callable[[], list[int]] = list
    routes: StepRoutedExperts | None = None
    may_feed: bool = False
    judged: bool = False

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started, timings = time.perf_counter(), self.result.timings
        yield
        setattr(timings, phase, getattr(timings, phase) + time.perf_counter() - started)


class RankZero:
    """Drafts, announces, runs, picks and judges each step."""

    def __init__(
        self,
        executor: Executor,
        picker: SamplingRule,
        speculator: Speculator,
        router: Channel,
        workers: Sequence[Channel],
    ) -> None:
        self._executor, self._picker, self._speculator = executor, picker, speculator
        self._router, self._workers = router, workers
        self._slots: dict[int, Slot] = {}

    def run(self) -> NoReturn:
        unread: Step | None = None
        model = self._executor.model
        if load := model.expert_load:
            load.start_reading()()  # the warm-up's
        while True:
            if unread and not self._plan_comes_first(unread):
                self._finish(unread)
                unread = None
            step = self._receive()
            if unread and self._feeds(unread, step.plan):
                logits = self._start_fed(step, unread)
            else:
                if unread:
                    self._finish(unread)
                logits = self._start(step)
            if load:
                step.expert_choices = load.start_reading()
            if model.routing_log:
                step.routes = StepRoutedExperts(
                    model.backend, model.routing_log, step.verify, step.spans
                )
            with step.timing("pick"):
                step.picks = self._picker.launch(logits, [span[2] for span in step.spans])
            del logits  # or the next step would need memory for both
            unread = step

    def _plan_comes_first(self, step: Step) -> bool:
        with step.timing("forward"):
            while not step.picks.ready():
                if step.may_feed and self._router.has_message():
                    return True
        return False

    def _receive(self) -> Step:
        started = time.perf_counter()
        plan = self._router.receive(Plan)
        step = Step(plan, Result(step=plan.step))
        # If every slot is new, rank 0 was waiting for clients rather than for the router.
        if len(plan.work) > len(plan.admissions):
            step.result.timings.wait = time.perf_counter() - started
        return step

    @staticmethod
    def _feeds(last: Step, plan: Plan) -> bool:
        slots = {span[0].number for span in last.spans}
        same = all(work.slot in slots and not work.prefill_rows for work in plan.work)
        return same and not plan.releases

    def _start(self, step: Step) -> Tensor:
        with step.timing("draft"):
            self._update_slots(step.plan)
            prefills, verifies = self._sort_work(step.plan)
            spans = [slot.prefill_span(work) for slot, work in prefills]
            rows = sum(span[3] for span in spans) + len(verifies)
            budget = step.plan.draft_budget
            drafts = self._speculator.draft(_draft_orders(verifies, budget), rows, budget)
            spans += [slot.verify_span(drafts.get(slot.number)) for slot, _ in verifies]
            self._announce(step, spans, fed=False)
            step.may_feed = not (
                drafts or prefills or self._picker.bars_feeding(_numbers(verifies))
            )
        with step.timing("forward"):
            return self._executor.forward(step.verify)

    def _start_fed(self, step: Step, last: Step) -> Tensor:
        with step.timing("forward"):
            self._speculator.begin(step.plan)
            self._judge(last, [1] * len(last.spans))
            _, verifies = self._sort_work(step.plan)
            self._announce(step, [slot.fed_span() for slot, _ in verifies], fed=True)
            row_of = {span[0]: row for row, span in enumerate(last.spans)}
            rows = [row_of[span[0]] for span in step.spans]
            logits = self._executor.forward(step.verify, (last.picks.tokens, rows))
        self._finish(last)
        with step.timing("draft"):
            # Too late for this step; but if it would have had drafts, the next gets its chance.
            going_on = [(slot, room) for slot, room in verifies if not slot.stuck]
            orders = _draft_orders(going_on, budget := step.plan.draft_budget)
            step.may_feed = not self._speculator.would_draft(orders, len(going_on), budget)
        return logits

    def _update_slots(self, plan: Plan) -> None:
        self._speculator.begin(plan)
        for slot in plan.releases:
            del self._slots[slot]
            self._picker.release(slot)
        for admission in plan.admissions:
            self._slots[admission.slot] = new = Slot(admission)
            self._speculator.admit(admission, new.tokens)
            self._picker.admit(admission)

    def _sort_work(self, plan: Plan) -> tuple[list[tuple[Slot, Work]], _Verifies]:
        """The prefills and the verifies that can run. The router asks again for the others."""
        prefills, verifies = [], []
        for work in plan.work:
            slot = self._slots[work.slot]
            if (room := slot.room(work)) <= 0:
                continue
            if work.prefill_rows:
                prefills.append((slot, work))
            else:
                verifies.append((slot, room))
        if unready := self._picker.unready(_numbers(verifies), _PATIENCE_SECONDS * (not prefills)):
            verifies = [(slot, room) for slot, room in verifies if slot.number not in unready]
        return prefills, verifies

    def _announce(self, step: Step, spans: list[SlotSpan], *, fed: bool) -> None:
        if self._workers:
            spans.sort(key=lambda span: span[0].home)
        step.spans, step.result.fed = spans, fed
        step.verify = VerifyCommand(
            step=step.plan.step,
            releases=step.plan.releases,
            blocks=[work.blocks for work in step.plan.work if work.HasField("blocks")],
            spans=[span[1] for span in spans],
            fed=fed,
            ids_per_token=self._executor.model.spec.ids_per_token,
        )
        if self._executor.graphs and spans:
            step.verify.bucket = self._executor.graphs.bucket_for(most_rows_at_home(step.verify))
        self._tell_workers(step.verify)

    def _judge(self, step: Step, committed_rows: list[int]) -> None:
        verdict = CommittedRows(step=step.plan.step, committed_rows=committed_rows)
        self._tell_workers(verdict)
        self._executor.commit(step.verify, verdict)
        for span, rows in zip(step.spans, committed_rows, strict=True):
            span[0].position += rows
        step.judged = True

    def _tell_workers(self, message: VerifyCommand | CommittedRows) -> None:
        if self._workers:
            self._workers[0].send_to_all(message, self._workers[1:])

    def _finish(self, step: Step) -> None:
        counts, committed_rows = self._speculator.counts, []
        rows = prefill_rows = 0
        with step.timing("pick"):
            outcomes = step.picks.commit()
            for (slot, _, order, prefill), outcome in zip(step.spans, outcomes, strict=True):
                added = slot.extend(tokens := outcome.tokens[:])
                if outcome.error or outcome.complete:
                    slot.stuck = True
                committed_rows.append(kept := prefill or added or 1)
                outcome.epoch, outcome.committed_rows = slot.epoch, kept
                if drafted := 0 if prefill else len(order.drafts):
                    outcome.drafted = drafted
                if slot.max_drafts:
                    counts.settle(slot.number, tokens, drafted)
                    outcome.suspended = counts.is_suspended(slot.number)
                rows += prefill or 1 + drafted
                prefill_rows += prefill
            if not step.judged:
                self._judge(step, committed_rows)
            if step.routes:
                step.routes.add_to(outcomes)
            step.result.outcomes.extend(outcomes)
        step.result.expert_choices.extend(step.expert_choices())
        self._router.send(step.result)
        timings = step.result.timings
        counts.observe_step(rows, timings.forward + timings.pick, prefill=prefill_rows > 0)


def _numbers(verifies: _Verifies) -> list[int]:
    return [slot.number for slot, _ in verifies]


def _draft_orders(verifies: _Verifies, budget: int) -> list[DraftOrder]:
    return [
        DraftOrder(slot.number, slot.tokens, limit)
        for slot, room in verifies
        if slot.max_drafts and (limit := min(slot.max_drafts, room - 1, budget)) > 0
    ]
