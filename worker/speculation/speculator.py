"""Gathers a step's drafts.

They are what the drafters propose or the request's rules force, cut to those that pay and are
legal. Drafts change only speed, so nothing here can change a reply.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from paceline.proto.wire_pb2 import Admission, HomePlan, Shape, SharedReply
from paceline.worker.sampling.rule import SamplingRule
from paceline.worker.speculation.controller import DraftCounts
from paceline.worker.speculation.drafters.drafter import (
    Drafter,
    DraftOrder,
    ModelSource,
    Proposal,
)

logger = logging.getLogger(__name__)


class Speculator:
    """A home's one source of drafts. It asks a model only for slots that have no copy as good."""

    def __init__(
        self,
        copiers: Sequence[Drafter],
        model: ModelSource | None,
        counts: DraftCounts,
        sampler: SamplingRule,
    ) -> None:
        self.counts = counts
        self._copiers, self._model, self._sampler = copiers, model, sampler

    def begin(self, plan: HomePlan, *, forget: bool) -> None:
        for slot in plan.releases:
            for copier in self._copiers:
                copier.release(slot)
            self.counts.release(slot)
        if forget:
            for copier in self._copiers:
                copier.forget()
        if self._model:
            self._model.begin(plan, forget=forget)

    def admit(self, admission: Admission, tokens: Sequence[int]) -> None:
        for copier in self._copiers:
            copier.admit(admission, tokens)

    def take_replies(self) -> list[SharedReply]:
        return [reply for copier in self._copiers for reply in copier.take_replies()]

    def add_reply(self, reply: SharedReply) -> None:
        for copier in self._copiers:
            copier.add_reply(reply)

    def join(self, shape: Shape) -> None:
        """Takes part in a drafter's pass that only other homes asked for."""
        assert self._model
        self._model.join(shape)

    def draft(self, orders: Sequence[DraftOrder], rows: int, budget: int) -> dict[int, list[int]]:
        """Returns the drafts of each slot that has any, for a step of `rows` rows without them."""
        proposals = self._propose_cheaply(orders)
        if self._model and (asked := self._worth_a_pass(orders, proposals, rows, budget)):
            made = self._model.propose(asked, self.counts.worth_going_on)
            self.counts.observe_pass(self._model.pass_seconds)
            for order, proposal in zip(asked, made, strict=True):
                rivals = [proposals.pop(order.slot, None), proposal]
                if offers := [each for each in rivals if each and each.tokens]:
                    proposals[order.slot] = self.counts.best_of(order.slot, offers)
        drafts = {}
        for slot, count in self.counts.choose(proposals, rows, budget).items():
            tokens = proposals[slot].tokens[:count]
            if legal := self._sampler.count_legal(slot, tokens):
                drafts[slot] = list(tokens[:legal])
        return drafts

    def would_draft(self, orders: Sequence[DraftOrder], rows: int, budget: int) -> bool:
        """Stands in for `draft` in a step that has started without drafts. It runs no model."""
        proposals = self._propose_cheaply(orders)
        chosen = self.counts.choose(proposals, rows, budget)
        return any(chosen.values()) or bool(self._worth_a_pass(orders, proposals, rows, budget))

    def _propose_cheaply(self, orders: Sequence[DraftOrder]) -> dict[int, Proposal]:
        """Returns the copies and the forced tokens, which need no model."""
        looked_at = orders if self.counts.worth_looking(len(orders)) else ()
        awake = [order for order in looked_at if not self.counts.is_suspended(order.slot)]
        proposals: dict[int, Proposal] = {}
        try:
            for order, *copies in zip(
                awake, *(each.propose(awake) for each in self._copiers), strict=True
            ):
                if offers := [each for each in copies if each.tokens]:
                    proposals[order.slot] = self.counts.best_of(order.slot, offers)
        except Exception:
            logger.exception("the drafter failed, so this step has none of its drafts")
        for order in orders:
            if forced := list(self._sampler.forced_tokens(order.slot)[: order.limit]):
                own = proposals.get(order.slot, Proposal())
                tokens = own.tokens if list(own.tokens[: len(forced)]) == forced else forced
                proposals[order.slot] = replace(own, tokens=tokens, certain=len(forced))
        return proposals

    def _worth_a_pass(
        self, orders: Sequence[DraftOrder], copies: dict[int, Proposal], rows: int, budget: int
    ) -> list[DraftOrder]:
        """Returns the orders for the model, cut to the number of drafts that is worth making."""
        if self._model is None:
            return []
        copying = self.counts.better_copied(copies, rows)
        rooms = {
            order.slot: room
            for order in orders
            if order.slot not in copying
            and not self.counts.is_suspended(order.slot)
            and (room := self._model.room(order))
        }
        count = self.counts.worth_making(rooms, rows, budget, self._model.pace) if rooms else 0
        return [
            replace(o, limit=min(count, rooms[o.slot])) for o in orders if count and o.slot in rooms
        ]
