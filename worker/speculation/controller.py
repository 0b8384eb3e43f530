"""Chooses how many drafts each sequence verifies. It has no clock, tensor or socket.

The unit of time is a step with no drafts, and a *speed* is a sequence's tokens in that time.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import truediv
from typing import Protocol

import numpy as np

from paceline.proto.encoding import MAX_WIDTH
from paceline.worker.speculation.acceptance import Acceptance, Record
from paceline.worker.speculation.costs import PassCost, StepCost, Stopping
from paceline.worker.speculation.drafters.drafter import Pace, Proposal

_LEAST_CHANCE = 0.05
_MARGIN = 1.02  # for error in the estimates, which choosing the best of them rewards
_BALANCE_MEMORY = 0.9
_BALANCE_LIMIT = 2.0  # tokens
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 128  # tokens
_STEPS_PER_PLAN = 8  # A plan of when to stop a model lasts this long.
# After so many steps with no draft, so many sequences are looked at only once in so many steps.
_BARREN_STEPS, _CROWD, _STEPS_PER_LOOK = 16, 32, 4
_SURE_MATCH = 6  # With fixed counts, a match this long is used in place of a model's pass.


class DraftCounts(Protocol):
    """The seam for deciding which drafts are worth making and verifying."""

    def is_suspended(self, slot: int) -> bool:
        """Says whether the slot's drafters should rest for now."""

    def worth_looking(self, sequences: int) -> bool:
        """Says whether to look for copies in this step, for so many sequences."""

    def best_of(self, slot: int, proposals: Sequence[Proposal]) -> Proposal:
        """Chooses among a slot's proposals, of which a model's comes last."""

    def better_copied(self, copies: Mapping[int, Proposal], rows: int) -> Collection[int]:
        """Returns the slots whose copies are so good that a model need not run."""

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, pace: Pace) -> int:
        """Returns how many drafts a model should make for each slot, up to the slot's room."""

    def worth_going_on(self, made: Mapping[int, Proposal]) -> Collection[int]:
        """Returns the slots for which another pass pays, after the latest `worth_making`."""

    def observe_pass(self, seconds: float | None) -> None:
        """Learns the time of a model's pass, which is None if it had much to catch up on."""

    def choose(self, proposals: Mapping[int, Proposal], rows: int, budget: int) -> dict[int, int]:
        """Shares at most `budget` drafts among the slots, in a step of `rows` rows without them."""

    def settle(self, slot: int, tokens: Sequence[int], drafted: int) -> None:
        """Learns that the slot gained `tokens` from a verify of `drafted` drafts."""

    def observe_step(self, rows: int, seconds: float, *, prefill: bool, others: int = 0) -> None:
        """Learns the time of a step of `rows` on this home, and `others` on the rest."""

    def release(self, slot: int) -> None: ...


class FixedCounts:
    """Verifies every proposal whole, while the budget lasts."""

    def is_suspended(self, slot: int) -> bool:
        return False

    def worth_looking(self, sequences: int) -> bool:
        return True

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

    def observe_step(self, rows: int, seconds: float, *, prefill: bool, others: int = 0) -> None:
        pass

    def release(self, slot: int) -> None:
        pass


@dataclass
class _Account:
    """How well one sequence's drafts have paid."""

    copies: Record = field(default_factory=Record)
    models: Record = field(default_factory=Record)
    balance: float = 0  # recent drafts accepted, less the tokens that their time was worth
    paused_for: int = 0
    next_pause: int = _FIRST_PAUSE

    def record_for(self, proposal: Proposal) -> Record:
        return self.copies if proposal.confidence else self.models


class AdaptiveCounts:
    """Maximises the step's expected tokens for its time."""

    def __init__(self) -> None:
        self._acceptance, self._cost = Acceptance(), StepCost()
        self._accounts: defaultdict[int, _Account] = defaultdict(_Account)
        # The keys are the octaves of a step's rows and of a pass's, as the two do not grow alike.
        self._pass_costs: defaultdict[tuple[int, int], PassCost] = defaultdict(PassCost)
        self._passes = self._pass_costs[1, 1]
        self._stopping: Stopping | None = None
        # The step that `_stopping` was planned for, and the steps since.
        self._planned_rows = self._planned_drafting = self._plan_age = 0
        self._model_speed = 1.0  # that the latest `worth_making` foresaw
        self._model_ran = False  # for the coming choice
        self._plain_rows = 1  # of the latest choice
        self._price = 0.0  # of a draft in the latest choice, in tokens
        self._barren_steps = 0  # in a row, for which no draft was chosen

    def is_suspended(self, slot: int) -> bool:
        return self._accounts[slot].paused_for > 0

    def worth_looking(self, sequences: int) -> bool:
        """Looking costs the host for each sequence, and in a crowd a late copy loses little."""
        barren = self._barren_steps
        return sequences < _CROWD or barren < _BARREN_STEPS or barren % _STEPS_PER_LOOK == 0

    def best_of(self, slot: int, proposals: Sequence[Proposal]) -> Proposal:
        if len(proposals) == 1:
            return proposals[0]
        # Squares favour a few sure drafts over many doubtful ones, which would not be verified.
        best = max(proposals, key=lambda each: sum(c * c for c in self._chances(slot, each)))
        for other in proposals:
            if other is not best:
                self._acceptance.follow(self._accounts[slot].record_for(other), other)
        return best

    def better_copied(self, copies: Mapping[int, Proposal], rows: int) -> Collection[int]:
        if not copies:
            return ()
        times, least = self._cost.ratios(rows, MAX_WIDTH - 1, rows).tolist(), self._model_speed
        return {
            slot
            for slot, copy in copies.items()
            if copy.certain
            or max(map(truediv, accumulate(self._chances(slot, copy), initial=1), times)) > least
        }

    def worth_making(self, rooms: Mapping[int, int], rows: int, budget: int, pace: Pace) -> int:
        if not (most := min(max(rooms.values()), budget // len(rooms))):
            return 0
        self._passes = self._pass_costs[rows.bit_length(), len(rooms).bit_length()]
        if pace is Pace.WATCHED:
            # One pass is enough to learn what passes cost.
            best, speed = most if self._passes.timed else 1, self._plan_stopping(rows, len(rooms))
        else:
            best, speed = self._best_count(rooms, rows, most, pace)
        self._model_speed, best = max(speed, 1), best if speed >= _MARGIN else 0
        return min(most, 2) if self._passes.is_time_to_probe(best > 0) else best

    def worth_going_on(self, made: Mapping[int, Proposal]) -> Collection[int]:
        assert self._stopping
        worths = {
            slot: self._stopping.worth(len(each.tokens), min(self._chances(slot, each)))
            for slot, each in made.items()
        }
        price = self._planned_rows * self._passes.ratio * self._model_speed
        return [s for s, worth in worths.items() if worth] if sum(worths.values()) > price else ()

    def observe_pass(self, seconds: float | None) -> None:
        self._passes.observe_pass(seconds)
        self._model_ran = True

    def choose(self, proposals: Mapping[int, Proposal], rows: int, budget: int) -> dict[int, int]:
        counts = self._choose(proposals, rows, budget)
        self._barren_steps = 0 if counts else self._barren_steps + 1
        return counts

    def _choose(self, proposals: Mapping[int, Proposal], rows: int, budget: int) -> dict[int, int]:
        offers: list[tuple[float, int]] = []
        self._plain_rows, model_ran, self._model_ran = rows, self._model_ran, False
        for slot, proposal in proposals.items():
            chances = takewhile(_LEAST_CHANCE.__le__, self._chances(slot, proposal))
            offers += [(chance, slot) for chance in chances]
            self._acceptance.follow(self._accounts[slot].record_for(proposal), proposal)
        # A slot's chances only fall, so the best n offers are a leading part of each proposal.
        offers = sorted(offers, reverse=True)[:budget]
        if not offers:
            return {}
        costs = self._cost.ratios(rows, len(offers))
        tokens = np.cumsum([rows, *(chance / _MARGIN for chance, _ in offers)])
        if model_ran:  # Its time is already spent, so only the rows' time is weighed.
            best = int((tokens - rows * self._model_speed * costs).argmax())
        else:
            best = int((speeds := tokens / costs).argmax())
            best_chance, _ = offers[0]
            if speeds[best] < _MARGIN * rows and best_chance < 1:
                return {}
        self._price = rows * (costs[best] - 1) / max(best, 1)
        return Counter(slot for _, slot in offers[:best])

    def settle(self, slot: int, tokens: Sequence[int], drafted: int) -> None:
        account = self._accounts[slot]
        for token in tokens:
            self._acceptance.observe(account.copies, token)
            self._acceptance.observe(account.models, token)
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

    def observe_step(self, rows: int, seconds: float, *, prefill: bool, others: int = 0) -> None:
        if prefill or not rows:
            self._cost.interrupt()  # A prompt's rows skip the head, and wake other experts.
            self._passes.observe_step(None)
            return
        self._cost.observe(rows, seconds, others)
        drafts = max(rows - self._plain_rows, 0)
        self._passes.observe_step(
            seconds / (self._cost.ratios(rows - drafts, drafts)[-1] if drafts else 1)
        )

    def release(self, slot: int) -> None:
        self._accounts.pop(slot, None)

    def _plan_stopping(self, rows: int, drafting: int) -> float:
        """Plans again when to stop the model, if need be, and returns the step's speed."""
        self._plan_age += 1
        # A pass's cost is at first a guess, and a plan made on that must not outlive it.
        patience = min(_STEPS_PER_PLAN, self._passes.timed // 2)
        fits = (self._planned_rows, self._planned_drafting) == (rows, drafting)
        if self._plan_age > patience or not fits or not self._stopping:
            # The sequences that draft bear the time of the whole step.
            share, times = drafting / rows, self._cost.ratios(rows, MAX_WIDTH // 2, drafting)
            costs = np.diff(times) / share, self._passes.ratio / share
            self._stopping = Stopping(*self._acceptance.classes(), *costs)
            self._planned_rows, self._planned_drafting, self._plan_age = rows, drafting, 0
        return 1 + (self._stopping.speed - 1) * drafting / rows

    def _chances(self, slot: int, proposal: Proposal) -> Iterator[float]:
        return self._acceptance.chances(self._accounts[slot].record_for(proposal), proposal)

    def _best_count(
        self, rooms: Mapping[int, int], rows: int, most: int, pace: Pace
    ) -> tuple[int, float]:
        """Returns the best number of drafts for a model to make, and the step's speed with it."""
        gains, added = np.zeros(most + 1), np.zeros(most + 1, np.int64)
        for slot, room in rooms.items():
            chances = list(self._chances(slot, Proposal(range(min(room, most)))))
            gains[1 : len(chances) + 1] += chances
            added[1 : len(chances) + 1] += 1
        passes = np.arange(most + 1).clip(0, 1 if pace is Pace.BLOCK else most)
        costs = self._cost.ratios(rows, added.sum())[added.cumsum()] + passes * self._passes.ratio
        speeds = (rows + gains.cumsum() / _MARGIN) / costs
        return int(speeds.argmax()), float(speeds.max()) / rows
