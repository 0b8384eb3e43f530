"""Counts what one layer's routed experts send between ranks. Nothing here imports torch."""

import sys
from dataclasses import dataclass
from math import comb
from typing import NamedTuple

from paceline.worker.config.layers import ExpertsSpec
from paceline.worker.config.layout import Layout
from paceline.worker.config.slices import even_shares

# The host must wait for the routing before a sparse exchange, and then plan it. A rank could have
# sent about so much in that time.
PLANNING_BYTES = 1 << 20
_ID_BYTES, _RESIDUAL_BYTES, _SUM_BYTES = 4, 4, 8
LEAST_ROUND_ROWS = 1024


def most_round_choices(rows: int, top_k: int, ranks: int) -> int:
    """Limits the choices that a rank runs in one round of a sparse exchange, and so its memory.

    It is twice what even routing would bring, if each rank dispatched `rows`.
    """
    return top_k * max(2 * rows, ranks, LEAST_ROUND_ROWS)


class Traffic(NamedTuple):
    """The cost of one layer's routed experts."""

    row_bytes: float  # for each row of the pass, over all the links
    collectives: int  # in which every rank takes part


class Reach(NamedTuple):
    """How much of a row's work lies, on average, away from the rank that dispatches it."""

    ranks: float
    choices: float


@dataclass(frozen=True)
class ExpertTraffic:
    """One layer in one layout. It includes the gather that makes the residual whole again."""

    spec: ExpertsSpec
    hidden_size: int
    layout: Layout
    value_bytes: int  # of a row's values between kernels: 4 on a CPU, and 2 on a GPU

    def of_pass(self, rows: int, *, padded: bool = False, reach: Reach | None = None) -> Traffic:
        """Follows the ranks' own choice for a pass in which all the homes have `rows` together."""
        if self.layout.ranks == 1:
            return Traffic(0, 0)
        if self.layout.slices_experts:
            return self.sliced()
        return self.dense() if padded or rows <= self.most_dense_rows else self.sparse(reach)

    @property
    def most_dense_rows(self) -> int:
        """A pass with more rows uses the sparse exchange, unless it is padded."""
        saved = self.dense().row_bytes - self.sparse().row_bytes
        if self.layout.slices_experts or saved <= 0:
            return sys.maxsize
        return int(PLANNING_BYTES * self.layout.ranks / saved)

    def sliced(self) -> Traffic:
        inner = self.spec.routing.top_k * self.spec.inner_size * self.value_bytes
        return self._then_gathered(Traffic((self.layout.ranks - 1) * inner, 1))

    def dense(self) -> Traffic:
        """Every row goes to every rank, and each of those returns its sums."""
        others, dispatches = self.layout.ranks - 1, self.layout.homes > 1
        out = others * self.hidden_size * self.value_bytes if dispatches else 0
        back = others * (self.hidden_size + 1) * _SUM_BYTES
        return self._then_gathered(Traffic(out + back, 2 if dispatches else 1))

    def sparse(self, reach: Reach | None = None) -> Traffic:
        """A row's choices go to every rank, and the row itself only to those that they name."""
        reach, row = reach or self.even_reach(), self.hidden_size * self.value_bytes
        ids = (self.layout.ranks - 1) * self.spec.routing.top_k * _ID_BYTES
        dispatches = self.layout.homes > 1
        out = ids + reach.ranks * row if dispatches else 0
        return self._then_gathered(Traffic(out + reach.choices * row, 3 if dispatches else 1))

    def even_reach(self) -> Reach:
        """Expects every set of experts to be as likely as any other."""
        ranks, experts, top_k = self.layout.ranks, self.spec.experts, self.spec.routing.top_k
        missed = sum(comb(experts - len(share), top_k) for share in even_shares(experts, ranks))
        away = (ranks - 1) / ranks
        return Reach((ranks - missed / comb(experts, top_k)) * away, top_k * away)

    def _then_gathered(self, traffic: Traffic) -> Traffic:
        if not (others := self.layout.home_ranks - 1):
            return traffic
        residual = others * self.hidden_size * _RESIDUAL_BYTES
        return Traffic(traffic.row_bytes + residual, traffic.collectives + 1)
