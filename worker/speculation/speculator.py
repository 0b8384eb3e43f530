"""A step's drafts: what the drafters propose or the rules force, as many as pay and are legal.

Which drafts each sequence verifies. Pure: it has no clock, tensor or socket.

A count only changes speed, so nothing here is bound by the promise.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from paceline.proto.wire_pb2 import Admission, Plan
from paceline.worker.sampling.rule import SamplingRule
from paceline.worker.speculation.drafters.drafter import (
    Drafter,
    DraftOrder,
    ModelSource,
    Pace,
    Proposal,
)

_SURE_MATCH = 6  # so long a match is used in place of a model's pass


class DraftCounts(Protocol):
    def is_suspended(self, slot: int) -> bool:
        """If so, the drafter is not asked."""

    def best_of(self, slot: int, proposals: Sequence[Proposal]) -> Proposal:
        """A model's comes last."""

    def better_copied(self, copies: Mapping[int, Proposal], rows: int) -> Collection[int]:
        """The slots for which a model need not run."""

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, pace: Pace) -> int:
        """How many drafts a model should make for each of these slots, up to its room."""

    def worth_going_on(self, made: Mapping[int, Proposal]) -> Collection[int]:
        """As GoOn, for the latest `worth_making`."""

    def observe_pass(self, seconds: float | None) -> None:
        """None if it had much to catch up on."""

    def choose(self, proposals: Mapping[int, Proposal], rows: int, budget: int) -> dict[int, int]:
        """Counts by slot, `budget` at most in all, for a step that has `rows` rows without them."""

    def settle(self, slot: int, tokens: Sequence[int], drafted: int) -> None:
        """The slot gained `tokens` from a verify of `drafted` drafts."""

    def observe_step(self, rows: int, seconds: float, *, prefill: bool) -> None: ...

    def release(self, slot: int) -> None: ...


class FixedCounts:
    """Verifies every proposal whole, while the budget lasts."""

    def is_suspended(self, slot: int) -> bool:
        return False

    def best_of(self, slot: int, proposals: Sequence[Proposal]) -> Proposal:
        return max(proposals, key=lambda each: each.confidence or _SURE_MATCH)

    def better_copied(self, copies: Mapping[int, Proposal], rows: int) -> Collection[int]:
        return {s for s, copy in copies.items() if copy.certain or copy.confidence >= _SURE_MATCH}

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, pace: Pace) -> int:
        return max(rooms.values())

    def worth_going_on(self, made: Mapping[int, Proposal]) -> Collection[int]:
        return made

    def observe_pass(self, seconds: float | None) -> None:
        pass

    def choose(self, proposals: Mapping[int, Proposal], rows: int, budget: int) -> dict[int, int]:
        counts = {}
        for slot, proposal in proposals.items():
            counts[slot] = min(len(proposal.tokens), budget)
            budget -= counts[slot]
        return counts

    def settle(self, slot: int, tokens: Sequence[int], drafted: int) -> None:
        pass

    def observe_step(self, rows: int, seconds: float, *, prefill: bool) -> None:
        pass

    def release(self, slot: int) -> None:
        pass


logger = logging.getLogger(__name__)


class Speculator:
    """Rank 0's one source of drafts."""

    def __init__(
        self,
        copiers: Sequence[Drafter],
        model: ModelSource | None,
        counts: DraftCounts,
        sampler: SamplingRule,
    ) -> None:
        """The model is asked only for the slots that have no copy as good."""
        self.counts = counts
        self._copiers, self._model, self._sampler = copiers, model, sampler

    def begin(self, plan: Plan) -> None:
        for slot in plan.releases:
            for copier in self._copiers:
                copier.release(slot)
            self.counts.release(slot)
        if plan.forget:
            for copier in self._copiers:
                copier.forget()
        if self._model:
            self._model.begin(plan)

    def admit(self, admission: Admission, tokens: Sequence[int]) -> None:
        for copier in self._copiers:
            copier.admit(admission, tokens)

    def draft(self, orders: Sequence[DraftOrder], rows: int, budget: int) -> dict[int, list[int]]:
        """Only the slots that have drafts. The step has `rows` rows without them."""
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
        """In place of `draft`, for a step that has started without. It runs no model."""
        proposals = self._propose_cheaply(orders)
        chosen = self.counts.choose(proposals, rows, budget)
        return any(chosen.values()) or bool(self._worth_a_pass(orders, proposals, rows, budget))

    def _propose_cheaply(self, orders: Sequence[DraftOrder]) -> dict[int, Proposal]:
        awake = [order for order in orders if not self.counts.is_suspended(order.slot)]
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
