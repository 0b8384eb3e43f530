"""Rank 0's side of a model drafter, which runs on each sequence's home."""

import logging
import time
from collections.abc import Sequence

from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.proto.control_pb2 import Launch
from paceline.proto.encoding import MAX_WIDTH
from paceline.proto.limits import MAIN_GROUP
from paceline.proto.wire_pb2 import Admission, Draft, Drafts, DraftSpan, Plan
from paceline.worker.config.caches import StateSpec
from paceline.worker.config.drafters.drafter import DrafterSpec
from paceline.worker.parallel.channel import Channel
from paceline.worker.runtime.executor import Executor, block_changes
from paceline.worker.runtime.model_drafter import draft_span
from paceline.worker.speculation.drafters.drafter import DraftOrder, GoOn, Pace, Proposal

logger = logging.getLogger(__name__)


class RemoteDrafter:
    """Asks the homes for drafts, and tracks how far their drafters have read.

    It serves every kind of model drafter, whose `DrafterSpec` gives its limits.
    """

    def __init__(
        self, launch: Launch, spec: DrafterSpec, executor: Executor, workers: Sequence[Channel]
    ) -> None:
        self._spec, self._executor, self._workers = spec, executor, workers
        self.most_drafts, self.one_pass = spec.most_drafts(launch.limits.max_drafts), spec.one_pass
        # A drafter with recurrent state has no snapshots, so it reads every prompt whole.
        self._shares_blocks = not any(isinstance(cache, StateSpec) for cache in spec.caches)
        self.pace = Pace.BLOCK if spec.one_pass else Pace.COUNTED
        self.pass_seconds: float | None = None
        self._most_rows = launch.limits.max_num_batched_tokens
        self._admissions: dict[int, Admission] = {}
        self._read: dict[int, int] = {}  # rows of each slot that the drafter has cached
        self._filled: set[tuple[int, int]] = set()  # (home, block) that it has cached whole
        self._plan = Plan()
        if spec.model.context < launch.limits.max_model_len:
            logger.warning(
                "the drafter's context is %d tokens, and longer sequences get none of its drafts",
                spec.model.context,
            )

    def begin(self, plan: Plan) -> None:
        self._plan = plan
        if plan.forget:
            self._filled.clear()
        for slot in plan.releases:
            del self._admissions[slot]
            self._read.pop(slot, None)
        self._admissions |= {each.slot: each for each in plan.admissions}
        for change in (each for each in block_changes(plan) if each.group == MAIN_GROUP):
            admission = self._admissions[change.slot]
            cached = max(admission.cached_rows // BLOCK_ROWS - change.first, 0)
            self._filled -= {(admission.home, block) for block in change.ids[cached:]}

    def room(self, order: DraftOrder) -> int:
        """Returns the most drafts that it can make, which past the drafter's context is none."""
        left = self._spec.model.context - len(order.tokens)
        if self.one_pass and left < self.most_drafts:
            return 0
        return max(min(order.limit, self.most_drafts, left), 0)

    def propose(self, orders: Sequence[DraftOrder], go_on: GoOn) -> list[Proposal]:
        started, caught_up = time.perf_counter(), False
        changes = block_changes(self._plan)
        own = Draft(releases=self._plan.releases, blocks=changes)
        self._executor.update_tables(own)
        asked: dict[int, Draft] = {}
        # Other sequences wait while it catches up, so beside them it reads a little at a time.
        others = len(self._plan.work) > 1
        rows = min(self._most_rows, MAX_WIDTH * len(orders)) if others else self._most_rows
        rows_left = [rows] * (1 + len(self._workers))
        for order in orders:
            home = self._admissions[order.slot].home
            if span := self._span(order, rows_left[home]):
                rows_left[home] -= len(span.tokens)
                asked.setdefault(home, Draft(releases=own.releases, blocks=changes)).spans.append(
                    span
                )
        for home in filter(None, asked):
            self._workers[home - 1].send(asked[home])
        proposals = {}
        for home, draft in sorted(asked.items()):
            made = self._workers[home - 1].receive(Drafts) if home else self._executor.draft(draft)
            # A drafter that failed gives nothing, and is sent the same rows again.
            for span, each in zip(draft.spans, made.drafts, strict=False):
                proposals[span.slot] = Proposal(each.ids[:], odds=each.odds[:])
                self._note_read(span, home)
                caught_up |= len(span.tokens) > BLOCK_ROWS
        passes = 1 if self.one_pass else max(order.limit for order in orders)
        self.pass_seconds = None if caught_up else (time.perf_counter() - started) / passes
        return [proposals.get(order.slot, Proposal()) for order in orders]

    def _span(self, order: DraftOrder, most_rows: int) -> DraftSpan | None:
        """Returns the rows to read. A long backlog takes several steps, and drafts in the last."""
        start = len(order.tokens) - 1 if self.one_pass else self._rows_read(order.slot)
        tokens = order.tokens[start : start + most_rows]
        if not tokens:
            return None
        count = order.limit if start + len(tokens) == len(order.tokens) else 0
        return draft_span(self._admissions[order.slot], start, tokens, count)

    def _rows_read(self, slot: int) -> int:
        if slot not in self._read:
            admission, table, blocks = self._admissions[slot], self._executor.tables[slot], 0
            cached = admission.cached_rows // BLOCK_ROWS if self._shares_blocks else 0
            while blocks < cached and (admission.home, table[blocks]) in self._filled:
                blocks += 1
            self._read[slot] = max(blocks * BLOCK_ROWS, self._spec.first_row)
        return self._read[slot]

    def _note_read(self, span: DraftSpan, home: int) -> None:
        end = self._read[span.slot] = span.position + len(span.tokens)
        table = self._executor.tables[span.slot]
        self._filled |= {(home, b) for b in table[span.position // BLOCK_ROWS : end // BLOCK_ROWS]}
