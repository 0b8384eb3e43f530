"""A step's drafts: what the drafters propose or the rules force, as many as pay and are legal."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from paceline.proto.wire_pb2 import Plan
from paceline.worker.sampling.rule import PickRule
from paceline.worker.speculation.counts import DraftCounts
from paceline.worker.speculation.drafters.drafter import Drafter, DraftOrder, Proposal
from paceline.worker.speculation.drafters.remote import RemoteDrafter

logger = logging.getLogger(__name__)


class Speculator:
    """Rank 0's one source of drafts."""

    def __init__(
        self, copier: Drafter, model: RemoteDrafter | None, counts: DraftCounts, picker: PickRule
    ) -> None:
        """The model is asked only for the slots for which the copier has nothing."""
        self.counts = counts
        self._copier, self._model, self._picker = copier, model, picker

    def begin(self, plan: Plan) -> None:
        for slot in plan.releases:
            self._copier.release(slot)
            self.counts.release(slot)
        if self._model:
            self._model.begin(plan)

    def draft(self, orders: Sequence[DraftOrder], rows: int, budget: int) -> dict[int, list[int]]:
        """Only the slots that have drafts. The step has `rows` rows without them."""
        proposals = self._propose_cheaply(orders)
        if self._model and (asked := self._worth_a_pass(orders, proposals, rows, budget)):
            started = time.perf_counter()
            pairs = zip(asked, self._model.propose(asked), strict=True)
            proposals |= {order.slot: proposal for order, proposal in pairs if proposal.tokens}
            passes = 1 if self._model.one_pass else max(order.limit for order in asked)
            seconds = (time.perf_counter() - started) / passes
            self.counts.observe_pass(None if self._model.caught_up else seconds)
        drafts = {}
        for slot, count in self.counts.choose(proposals, rows, budget).items():
            tokens = proposals[slot].tokens[:count]
            if legal := self._picker.count_legal(slot, tokens):
                drafts[slot] = list(tokens[:legal])
        return drafts

    def would_draft(self, orders: Sequence[DraftOrder], rows: int, budget: int) -> bool:
        """In place of `draft`, for a step that has started without. It runs no model."""
        proposals = self._propose_cheaply(orders)
        chosen = self.counts.choose(proposals, rows, budget)
        return any(chosen.values()) or bool(self._worth_a_pass(orders, proposals, rows, budget))

    def _propose_cheaply(self, orders: Sequence[DraftOrder]) -> dict[int, Proposal]:
        awake = [order for order in orders if not self.counts.is_suspended(order.slot)]
        try:
            pairs = zip(awake, self._copier.propose(awake), strict=True)
            proposals = {order.slot: proposal for order, proposal in pairs if proposal.tokens}
        except Exception:
            logger.exception("the drafter failed, so this step has none of its drafts")
            proposals = {}
        for order in orders:
            if forced := list(self._picker.forced_tokens(order.slot)[: order.limit]):
                own = proposals.get(order.slot, Proposal())
                tokens = own.tokens if list(own.tokens[: len(forced)]) == forced else forced
                proposals[order.slot] = Proposal(tokens, own.confidence, certain=len(forced))
        return proposals

    def _worth_a_pass(
        self, orders: Sequence[DraftOrder], proposals: dict[int, Proposal], rows: int, budget: int
    ) -> list[DraftOrder]:
        if self._model is None:
            return []
        rooms = {
            order.slot: room
            for order in orders
            if order.slot not in proposals
            and not self.counts.is_suspended(order.slot)
            and (room := self._model.room(order))
        }
        count = self.counts.worth_making(rooms, rows, budget, self._model.one_pass) if rooms else 0
        return [
            replace(o, limit=min(count, rooms[o.slot])) for o in orders if count and o.slot in rooms
        ]
