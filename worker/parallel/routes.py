"""Plans a sparse exchange on the host, from the choices of all the ranks' rows.

Invariant: between two ranks, rows and outputs travel in the order of the choices. So both ends know
what each one is, and nothing else need be sent.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from paceline.kernels.interface.transfers import Array
from paceline.worker.config.slices import even_shares
from paceline.worker.config.traffic import most_round_choices


class Outward(NamedTuple):
    """What a rank sends for its own rows, and what it gets back."""

    rows: Array  # those for each rank in turn, among its own
    row_counts: list[int]
    places: Array  # [rows, top_k]: where each choice lies among all the rounds' outputs
    output_counts: list[int]


class Inward(NamedTuple):
    """The choices that name a rank's own experts."""

    rows: Array  # of each choice, among all the ranks' rows
    arrivals: Array  # and among the rows that arrive
    experts: Array
    row_counts: list[int]
    output_counts: list[int]


def plan_rounds(
    choices: Array, counts: list[int], shares: list[range], rank: int
) -> Iterator[tuple[Outward, Inward]]:
    """Rank r has `counts[r]` of the rows, and holds the experts `shares[r]`.

    One round is enough unless the routing is so uneven that it would overfill a rank's memory.
    """
    first, most = sum(counts[:rank]), most_round_choices(max(counts), choices.shape[1], len(counts))
    rounds = _cut(counts, 1)
    while any(_most_for_a_rank(_of_runs(choices, runs), shares) > most for runs in rounds):
        rounds = _cut(counts, 2 * len(rounds))
    for runs in rounds:
        own = runs[rank]
        outward = _outward(choices[own.start : own.stop], own.start - first, shares)
        yield outward, _inward(_of_runs(choices, runs), runs, shares[rank])


def _cut(counts: list[int], rounds: int) -> list[list[range]]:
    """Returns, for each round, each rank's run of rows."""
    by_rank = [
        [range(first + part.start, first + part.stop) for part in even_shares(count, rounds)]
        for first, count in zip(accumulate([0, *counts]), counts, strict=False)
    ]
    return [list(runs) for runs in zip(*by_rank, strict=True)]


def _of_runs(choices: Array, runs: list[range]) -> Array:
    return np.concatenate([choices[run.start : run.stop] for run in runs])


def _most_for_a_rank(choices: Array, shares: list[range]) -> int:
    loads = np.bincount(choices.ravel(), minlength=shares[-1].stop)
    return int(np.add.reduceat(loads, [share.start for share in shares]).max())


def _outward(choices: Array, first: int, shares: list[range]) -> Outward:
    """Takes the choices of a rank's own rows from `first` on."""
    holders = np.searchsorted([share.stop for share in shares], choices, side="right")
    is_needed = np.zeros((len(shares), len(choices)), bool)
    is_needed[holders.T, np.arange(len(choices))] = True
    places = np.empty(holders.size, np.int32)
    places[np.argsort(holders, axis=None, kind="stable")] = np.arange(holders.size)
    return Outward(
        rows=(first + is_needed.nonzero()[1]).astype(np.int32),
        row_counts=is_needed.sum(1).tolist(),
        places=first * choices.shape[1] + places.reshape(choices.shape),
        output_counts=np.bincount(holders.ravel(), minlength=len(shares)).tolist(),
    )


def _inward(choices: Array, runs: list[range], own: range) -> Inward:
    """Takes the choices of each rank's run of rows in turn."""
    held = np.flatnonzero((choices >= own.start) & (choices < own.stop))
    rows = np.concatenate([np.arange(run.start, run.stop) for run in runs])[
        held // choices.shape[1]
    ]
    arriving, arrivals = np.unique(rows, return_inverse=True)
    bounds = [0, *(run.stop for run in runs)]
    return Inward(
        rows=rows.astype(np.int32),
        arrivals=arrivals.astype(np.int32),
        experts=choices.ravel()[held],
        row_counts=np.diff(np.searchsorted(arriving, bounds)).tolist(),
        output_counts=np.diff(np.searchsorted(rows, bounds)).tolist(),
    )
