"""Decides which experts get copies, and where they go. It imports no torch.

A plan starts from what the ranks hold. Free places get copies of the heaviest experts, which also
damps the swings from step to step. Each further move relieves the busiest rank, and the plan stops
as soon as no move is worth its bytes.

Invariant: all arithmetic is in integers, so every rank that plans from the same loads makes the
same moves.
"""

from collections.abc import Iterator
from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.worker.balancing.arrangement import FREE, TURNS, Arrangement, Integers

_MEAN = 1 << 16  # Loads are scaled so that the mean rank has this much.
_LEAST_RELIEF = _MEAN // 50
_NEARNESS = 2  # A move to another node must gain so many times as much as one within a node.
_DEVIATIONS = 3  # A count may be off by so many times its square root through chance alone.


class _Moves(NamedTuple):
    """Candidates, each of which fills a place on the busiest rank and perhaps one elsewhere."""

    near: Integers  # places on the busiest rank
    near_experts: Integers  # what they then hold
    far: Integers
    far_experts: Integers
    changes: Integers  # [moves, ranks]: in the ranks' loads


def plan(start: Arrangement, rows: Integers, nodes: Integers) -> Iterator[Arrangement]:
    """Yields ever better arrangements for each expert's `rows`, each one move from the last.

    A move brings a rank at most one expert, and is searched for only when it is asked for.
    `nodes` has each rank's node.
    """
    ranks, total = len(start.held), int(rows.sum())
    if total < ranks:
        return
    loads = rows * (_MEAN * ranks) // total
    least_relief = max(_LEAST_RELIEF, _DEVIATIONS * _MEAN // isqrt(total // ranks))
    current = start
    for _ in range(2 * start.held.size):
        # Starting takes twice the relief of going on, so a rank near the threshold causes no churn.
        search, relief = _Search(current, loads), least_relief * (2 if current is start else 1)
        if (better := search.fill_a_place() or search.relieve(relief, nodes)) is None:
            return
        yield (current := better)


class _Search:
    """Finds one move from an arrangement."""

    def __init__(self, arrangement: Arrangement, loads: Integers) -> None:
        self._arrangement, self._held = arrangement, arrangement.held.ravel()
        ranks, places = arrangement.held.shape
        self._rank_of = np.arange(ranks * places) // places
        # These three have a last entry for FREE, which has no load and never lacks a copy.
        self._loads, self._copies = np.append(loads, 0), np.append(arrangement.copies, 2)
        self._holders = np.zeros((len(self._loads), ranks), np.int64)
        self._holders[self._held, self._rank_of] = self._held != FREE
        self._each = self._loads // self._copies
        self._by_rank: Integers = self._each[arrangement.held].sum(1)
        self._busiest = int(self._by_rank.argmax())
        near = np.arange(places) + self._busiest * places
        self._near = near[self._held[near] != FREE]

    def fill_a_place(self) -> Arrangement | None:
        """Gives the idlest rank with room the heaviest expert that leaves it below the busiest."""
        if not len(free := np.flatnonzero(self._held == FREE)):
            return None
        place = free[self._by_rank[self._rank_of[free]].argmin()]
        rank = self._rank_of[place]
        fits = self._by_rank[rank] + self._loads // (self._copies + 1) <= self._by_rank.max()
        wanted = fits & (self._holders[:, rank] == 0) & (self._copies < TURNS)
        if not (loads := self._each * wanted).any():
            return None
        return self._arrangement.replacing({place: int(loads.argmax())})

    def relieve(self, least_relief: int, nodes: Integers) -> Arrangement | None:
        """Makes the best move of those that take `least_relief` off the busiest rank."""
        kinds = self._new_copies(), self._swaps()
        moves = _Moves(*map(np.concatenate, zip(*kinds, strict=True)))
        before, busiest = self._by_rank, self._busiest
        after, limit = before + moves.changes, before[busiest] - least_relief
        relieves = (after[:, busiest] <= limit) & ((after <= limit) | (moves.changes <= 0)).all(1)
        # Squares favour the move that leaves all ranks most even, and not only the busiest.
        gains = (before @ before - np.einsum("mr,mr->m", after, after)) * relieves
        gains[nodes[self._rank_of[moves.far]] == nodes[busiest]] *= _NEARNESS
        if gains.max(initial=0) <= 0:
            return None
        best = gains.argmax()
        return self._arrangement.replacing(
            {moves.far[best]: moves.far_experts[best], moves.near[best]: moves.near_experts[best]}
        )

    def _new_copies(self) -> _Moves:
        """One of its experts is copied to a free place, or over an expert with other copies."""
        may_grow = self._copies[self._held[self._near]] < TURNS
        near, far = self._pairs(may_grow[:, None] & (self._copies[self._held] > 1))
        experts = self._held[near]
        each = self._loads[experts] // (self._copies[experts] + 1)
        changes = self._holders[experts] * (each - self._each[experts])[:, None]
        changes[np.arange(len(far)), self._rank_of[far]] = each
        return _Moves(near, experts, far, experts, changes + self._emptying(far))

    def _swaps(self) -> _Moves:
        """One of its experts changes places with a lighter one, or moves to a free place."""
        lighter = self._each[self._held] < self._each[self._held[self._near], None]
        near, far = self._pairs(lighter & (self._holders[self._held, self._busiest] == 0))
        leaving, coming = self._held[near], self._held[far]
        shift = self._each[leaving] - self._each[coming]
        changes = np.zeros((len(far), len(self._by_rank)), np.int64)
        changes[:, self._busiest] = -shift
        changes[np.arange(len(far)), self._rank_of[far]] = shift
        return _Moves(near, coming, far, leaving, changes)

    def _pairs(self, allowed: NDArray[np.bool_]) -> tuple[Integers, Integers]:
        """Pairs its places with the allowed ones on ranks that lack their experts."""
        lacking = self._holders[self._held[self._near]][:, self._rank_of] == 0
        near, far = np.nonzero(allowed & lacking)
        return self._near[near], far

    def _emptying(self, places: Integers) -> Integers:
        """Returns how the ranks' loads change if each of these places loses its expert."""
        experts = self._held[places]
        extra = self._loads[experts] // (self._copies[experts] - 1) - self._each[experts]
        changes: Integers = self._holders[experts] * extra[:, None]
        changes[np.arange(len(places)), self._rank_of[places]] = -self._each[experts]
        return changes
