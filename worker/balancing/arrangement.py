"""Says which of a layer's experts lies in each of the ranks' places. It imports no torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from paceline.worker.config.slices import even_shares

Integers = NDArray[np.int64]

FREE = -1  # A place that holds this is in no table.
TURNS = 60  # Rows take an expert's copies in turn, and most numbers of copies divide this one.


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Places are numbered through all the ranks, and each rank has as many.

    Invariant: every expert has between 1 and TURNS copies, and no rank has two of them.
    """

    experts: int
    held: Integers  # [ranks, places]: an expert, or FREE

    @classmethod
    def at_start(cls, experts: int, ranks: int, places: int) -> Self:
        """Gives each rank the experts that it would have if none ever moved."""
        held = np.full((ranks, places), FREE)
        for rank, share in enumerate(even_shares(experts, ranks)):
            first = share.start - loaded_run(share, experts, places).start
            held[rank, first : first + len(share)] = share
        return cls(experts, held)

    @cached_property
    def copies(self) -> Integers:
        """Counts each expert's copies."""
        return np.bincount(self.held[self.held != FREE], minlength=self.experts)

    def table(self) -> NDArray[np.int32]:
        """Returns the place to which each expert sends a row in each turn."""
        by_expert = np.argsort(self.held, axis=None, kind="stable")[-self.copies.sum() :]
        starts = np.cumsum(self.copies) - self.copies
        # Each expert starts at another of its copies, so that a lone row does not favour low ranks.
        turns = np.arange(TURNS) + np.arange(self.experts)[:, None]
        table: NDArray[np.int32] = by_expert[starts[:, None] + turns % self.copies[:, None]].astype(
            np.int32
        )
        return table

    def by_expert(self, rows: Integers) -> Integers:
        """Adds up the rows that were counted in each place."""
        totals, used = np.zeros(self.experts, np.int64), self.held != FREE
        np.add.at(totals, self.held[used], rows[used.ravel()])
        return totals

    def replacing(self, contents: dict[int, int]) -> "Arrangement":
        """Returns the arrangement in which these places hold other experts."""
        held = self.held.copy()
        held.flat[list(contents)] = list(contents.values())
        return Arrangement(self.experts, held)

    def arrivals(self, before: "Arrangement") -> NDArray[np.bool_]:
        """Marks the places that need other weights than they had `before`."""
        marks: NDArray[np.bool_] = (self.held != before.held) & (self.held != FREE)
        return marks


def loaded_run(share: range, experts: int, places: int) -> range:
    """Returns the experts that a rank reads at start-up. Any beyond its share are only filler."""
    first = min(share.start, experts - places)
    return range(first, first + places)
