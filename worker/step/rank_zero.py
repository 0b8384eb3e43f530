"""Rank 0's loop: Plans in, Results out.

Invariants: rank 0 alone decides drafts, picks and committed rows. All that it knows of a slot
can be rebuilt from the slot's tokens. A Verdict leaves before its Result and the next Verify.

While the device still works on one step, the next may be *fed*: launched on picks that the host
has not read. It can have no drafts, which would need those picks.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from torch import Tensor

from paceline.proto.protocol.encoding import most_rows_at_home
from paceline.proto.wire_pb2 import Plan, Result, Span, Verdict, Verify
from paceline.worker.parallel.channel import Channel
from paceline.worker.runtime.executor import Executor
from paceline.worker.sampling.rule import PendingPicks, PickOrder, PickRule
from paceline.worker.speculation.drafters.drafter import DraftOrder
from paceline.worker.speculation.speculator import Speculator
from paceline.worker.step.slots import Slot

_PATIENCE_SECONDS = 0.01  # with nothing else to run, before the router may have something


@dataclass
class Step:
    plan: Plan
    result: Result
    verify: Verify = field(init=False)
    orders: list[PickOrder] = field(init=False)  # one for each span
    picks: PendingPicks = field(init=False)
    expert_choices: Callable[[], list[int]] = list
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
        picker: PickRule,
        speculator: Speculator,
        router: Channel,
        workers: Sequence[Channel],
    ) -> None:
        self._executor, self._picker, self._speculator = executor, picker, speculator
        self._router, self._workers = router, workers
        self._slots: dict[int, Slot] = {}

    def run(self) -> NoReturn:
        unread: Step | None = None
        if load := self._executor.model.expert_load:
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
            with step.timing("pick"):
                step.picks = self._picker.launch(logits, step.orders)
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
        slots = {span.slot for span in last.verify.spans}
        same = all(work.slot in slots and not work.prefill_rows for work in plan.work)
        return same and not plan.releases

    def _start(self, step: Step) -> Tensor:
        with step.timing("draft"):
            self._update_slots(step.plan)
            self._put_off_the_unready(step.plan)
            drafts = self._speculator.draft(*self._draft_orders(step.plan))
            spans = [
                slot.next_span(work, drafts.get(work.slot, ()))
                for work in step.plan.work
                if (slot := self._slots[work.slot]).room(work) > 0
            ]
            self._announce(step, spans, fed=False)
            step.may_feed = not drafts and not any(
                span.prefill or self._picker.has_grammar(span.slot) for span, _ in spans
            )
        with step.timing("forward"):
            return self._executor.forward(step.verify)

    def _start_fed(self, step: Step, last: Step) -> Tensor:
        with step.timing("forward"):
            self._speculator.begin(step.plan)
            self._judge(last, [1] * len(last.verify.spans))
            spans = [
                slot.fed_span(work)
                for work in step.plan.work
                if (slot := self._slots[work.slot]).room(work) > 0
            ]
            self._announce(step, spans, fed=True)
            row_of = {span.slot: row for row, span in enumerate(last.verify.spans)}
            rows = [row_of[span.slot] for span in step.verify.spans]
            logits = self._executor.forward(step.verify, (last.picks.tokens, rows))
        self._finish(last)
        with step.timing("draft"):
            # Too late for this step; but if it would have had drafts, the next gets its chance.
            step.may_feed = not self._speculator.would_draft(*self._draft_orders(step.plan))
        return logits

    def _update_slots(self, plan: Plan) -> None:
        self._speculator.begin(plan)
        for slot in plan.releases:
            del self._slots[slot]
            self._picker.release(slot)
        for admission in plan.admissions:
            self._slots[admission.slot] = Slot.admit(admission)
            self._picker.admit(admission)

    def _put_off_the_unready(self, plan: Plan) -> None:
        """Leaves them no room in this step. The router asks again in the next."""
        verifies = [work for work in plan.work if not work.prefill_rows]
        patience = _PATIENCE_SECONDS if len(verifies) == len(plan.work) else 0
        unready = self._picker.unready([work.slot for work in verifies], patience)
        for work in verifies:
            if work.slot in unready:
                work.row_limit = 0

    def _draft_orders(self, plan: Plan) -> tuple[list[DraftOrder], int, int]:
        """Also the step's rows without drafts, and how many more it may have."""
        orders, rows = [], 0
        for work in plan.work:
            slot = self._slots[work.slot]
            rows += work.prefill_rows or slot.room(work) > 0
            limit = min(slot.max_drafts, slot.room(work) - 1, plan.draft_budget)
            if limit > 0 and not work.prefill_rows:
                orders.append(DraftOrder(work.slot, slot.tokens, limit))
        return orders, rows, plan.draft_budget

    def _announce(self, step: Step, spans: list[tuple[Span, PickOrder]], *, fed: bool) -> None:
        spans.sort(key=lambda pair: pair[0].home)
        step.orders = [order for _, order in spans]
        step.result.fed = fed
        step.verify = Verify(
            step=step.plan.step,
            releases=step.plan.releases,
            blocks=[work.blocks for work in step.plan.work if work.HasField("blocks")],
            spans=[span for span, _ in spans],
            fed=fed,
            codebooks=self._executor.model.spec.codebooks,
        )
        if self._executor.graphs and spans:
            step.verify.bucket = self._executor.graphs.bucket_for(most_rows_at_home(step.verify))
        for worker in self._workers:
            worker.send(step.verify)

    def _judge(self, step: Step, committed_rows: list[int]) -> None:
        verdict = Verdict(step=step.plan.step, committed_rows=committed_rows)
        for worker in self._workers:
            worker.send(verdict)
        self._executor.commit(step.verify, verdict)
        for span, rows in zip(step.verify.spans, committed_rows, strict=True):
            self._slots[span.slot].position += rows
        step.judged = True

    def _finish(self, step: Step) -> None:
        spans, counts = step.verify.spans, self._speculator.counts
        with step.timing("pick"):
            outcomes = step.picks.commit()
            for span, order, outcome in zip(spans, step.orders, outcomes, strict=True):
                slot = self._slots[span.slot]
                added = slot.extend(outcome.tokens)
                slot.stuck |= bool(outcome.error) or outcome.complete
                outcome.slot, outcome.epoch = span.slot, slot.epoch
                outcome.committed_rows = span.width if span.prefill else added or 1
                outcome.drafted = len(order.drafts)
                if slot.max_drafts:
                    counts.settle(span.slot, outcome.tokens, outcome.drafted)
                    outcome.suspended = counts.is_suspended(span.slot)
            if not step.judged:
                self._judge(step, [outcome.committed_rows for outcome in outcomes])
            step.result.outcomes.extend(outcomes)
        step.result.expert_choices.extend(step.expert_choices())
        self._router.send(step.result)
        timings = step.result.timings
        counts.observe_step(
            sum(span.width for span in spans),
            timings.forward + timings.pick,
            prefill=any(span.prefill for span in spans),
        )
