"""How many drafts each sequence verifies. Pure: it has no clock, tensor or socket.

A count only changes speed, so nothing here is bound by the promise.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Protocol

import numpy as np

from paceline.worker.speculation.acceptance import Acceptance, Record
from paceline.worker.speculation.cost import StepCost
from paceline.worker.speculation.drafters.drafter import Proposal
from paceline.worker.speculation.passes import PassCost

_LEAST_CHANCE = 0.05
_MARGIN = 1.02  # for error in the estimates, which choosing the best of them rewards
_BALANCE_MEMORY = 0.9
_BALANCE_LIMIT = 2.0  # tokens
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 128  # tokens


class DraftCounts(Protocol):
    def is_suspended(self, slot: int) -> bool:
        """If so, the drafter is not asked."""

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, one_pass: bool) -> int:
        """How many drafts a model should make for each of these slots, up to its room."""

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

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, one_pass: bool) -> int:
        return max(rooms.values())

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


@dataclass
class _Account:
    record: Record = field(default_factory=Record)
    balance: float = 0  # recent drafts accepted, less the tokens that their time was worth
    paused_for: int = 0
    next_pause: int = _FIRST_PAUSE


class AdaptiveCounts:
    """Maximises the step's expected tokens for its time."""

    def __init__(self) -> None:
        self._acceptance, self._cost = Acceptance(), StepCost()
        self._accounts: defaultdict[int, _Account] = defaultdict(_Account)
        self._passes = PassCost()
        self._plain_rows = 1  # of the latest choice
        self._price = 0.0  # of a draft in the latest choice, in tokens

    def is_suspended(self, slot: int) -> bool:
        return self._accounts[slot].paused_for > 0

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, one_pass: bool) -> int:
        most = min(max(rooms.values()), budget // len(rooms))
        gains, added = np.zeros(most + 1), np.zeros(most + 1, np.int64)
        for slot, room in rooms.items():
            unknown = Proposal(range(min(room, most)))
            chances = list(self._acceptance.chances(self._accounts[slot].record, unknown))
            gains[1 : len(chances) + 1] += chances
            added[1 : len(chances) + 1] += 1
        passes = np.arange(most + 1).clip(0, 1 if one_pass else most)
        costs = self._cost.ratios(rows, added.sum())[added.cumsum()] + passes * self._passes.ratio
        speeds = (rows + gains.cumsum() / _MARGIN) / costs
        best = int(speeds.argmax()) if speeds.max() >= _MARGIN * rows else 0
        return min(most, 2) if self._passes.is_time_to_probe(best > 0) else best

    def observe_pass(self, seconds: float | None) -> None:
        self._passes.observe_pass(seconds)

    def choose(self, proposals: Mapping[int, Proposal], rows: int, budget: int) -> dict[int, int]:
        offers: list[tuple[float, int]] = []
        self._plain_rows = rows
        for slot, proposal in proposals.items():
            record = self._accounts[slot].record
            chances = takewhile(_LEAST_CHANCE.__le__, self._acceptance.chances(record, proposal))
            offers += [(chance, slot) for chance in chances]
            self._acceptance.follow(record, proposal)
        # A slot's chances only fall, so the best n offers are a leading part of each proposal.
        offers = sorted(offers, reverse=True)[:budget]
        if not offers:
            return {}
        costs = self._cost.ratios(rows, len(offers))
        speeds = np.cumsum([rows, *(chance / _MARGIN for chance, _ in offers)]) / costs
        best = int(speeds.argmax())
        if speeds[best] < _MARGIN * rows and offers[0][0] < 1:
            return {}
        self._price = rows * (costs[best] - 1) / max(best, 1)
        return Counter(slot for _, slot in offers[:best])

    def settle(self, slot: int, tokens: Sequence[int], drafted: int) -> None:
        account = self._accounts[slot]
        for token in tokens:
            self._acceptance.observe(account.record, token)
        account.paused_for = max(account.paused_for - len(tokens), 0)
        if not drafted:
            return
        gain = len(tokens) - 1 - drafted * self._price
        account.balance = account.balance * _BALANCE_MEMORY + gain
        if account.balance > _BALANCE_LIMIT:
            account.next_pause = _FIRST_PAUSE
        # One miss of a long draft is expected now and then, and is no reason to pause.
        elif account.balance < -_BALANCE_LIMIT and account.balance < gain:
            account.balance, account.paused_for = 0, account.next_pause
            account.next_pause = min(2 * account.next_pause, _LONGEST_PAUSE)

    def observe_step(self, rows: int, seconds: float, *, prefill: bool) -> None:
        if prefill or not rows:
            self._cost.interrupt()  # its rows skip the head, and wake other experts
            self._passes.observe_step(None)
            return
        self._cost.observe(rows, seconds)
        drafts = max(rows - self._plain_rows, 0)
        self._passes.observe_step(
            seconds / (self._cost.ratios(rows - drafts, drafts)[-1] if drafts else 1)
        )

    def release(self, slot: int) -> None:
        self._accounts.pop(slot, None)
