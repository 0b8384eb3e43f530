"""Plans a sparse exchange on the host, from the choices of all the ranks' rows.

Invariant: between two ranks, rows and outputs travel in the order of the choices. So both ends know
what each one is, and nothing else need be sent.
"""

from typing import NamedTuple

import numpy as np

from paceline.kernels.interface.transfers import Array


class Outward(NamedTuple):
    """What a rank sends for its own rows, and what it gets back."""

    rows: Array  # those for each rank in turn
    row_counts: list[int]
    places: Array  # [rows, top_k]: where each choice lies among the outputs that return
    output_counts: list[int]


class Inward(NamedTuple):
    """The choices that name a rank's own experts."""

    rows: Array  # of each choice, among all the ranks' rows
    arrivals: Array  # and among the rows that arrive
    experts: Array
    row_counts: list[int]
    output_counts: list[int]


def plan_outward(choices: Array, shares: list[range]) -> Outward:
    """Takes this rank's rows' choices. Rank r holds the experts `shares[r]`."""
    holders = np.searchsorted([share.stop for share in shares], choices, side="right")
    is_needed = np.zeros((len(shares), len(choices)), bool)
    is_needed[holders.T, np.arange(len(choices))] = True
    places = np.empty(holders.size, np.int32)
    places[np.argsort(holders, axis=None, kind="stable")] = np.arange(holders.size)
    return Outward(
        rows=is_needed.nonzero()[1].astype(np.int32),
        row_counts=is_needed.sum(1).tolist(),
        places=places.reshape(choices.shape),
        output_counts=np.bincount(holders.ravel(), minlength=len(shares)).tolist(),
    )


def plan_inward(choices: Array, counts: list[int], own: range) -> Inward:
    """Takes every row's choices, of which `counts[r]` rows are rank r's."""
    held = np.flatnonzero((choices >= own.start) & (choices < own.stop))
    rows = held // choices.shape[1]
    arriving, arrivals = np.unique(rows, return_inverse=True)
    bounds = np.cumsum([0, *counts])
    return Inward(
        rows=rows.astype(np.int32),
        arrivals=arrivals.astype(np.int32),
        experts=choices.ravel()[held],
        row_counts=np.diff(np.searchsorted(arriving, bounds)).tolist(),
        output_counts=np.diff(np.searchsorted(rows, bounds)).tolist(),
    )
