"""Decides which rows go to which rank in a step, and how their results come home.

Invariant: every size comes from `counts`, the rows of each rank, on which all ranks agree
before the pass. A rank with no rows still takes part.
"""

from typing import Protocol

import torch
from torch import Tensor

from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.team import Solo, Team
from paceline.worker.parallel.transport import Loopback, ReducingTransport, Transport


class Dispatcher(Protocol):
    """All that a model knows of the other ranks."""

    placement: Placement
    team: Team  # the other ranks of this one's home
    transport: Transport  # for exchanges whose sizes do not follow from the counts
    exchanges: bool  # if not, rows and results stay where they are

    def dispatch(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Returns every rank's rows, in order of rank."""

    def combine(self, results: Tensor, counts: list[int]) -> Tensor:
        """Takes integer sums for each dispatched row. Returns ours: each rank's, or the total."""

    def join_columns(self, part: Tensor, counts: list[int], columns: int) -> Tensor:
        """Takes our share of the columns for each dispatched row. Returns our rows, whole."""


class Alone:
    """Serves a lone rank, or a drafter. It touches no tensor, so it waits for no kernel."""

    placement, exchanges = Placement(), False
    team: Team = Solo()
    transport: Transport = Loopback()

    def dispatch(self, rows: Tensor, counts: list[int]) -> Tensor:
        return rows

    def combine(self, results: Tensor, counts: list[int]) -> Tensor:
        return results

    def join_columns(self, part: Tensor, counts: list[int], columns: int) -> Tensor:
        return part


class EveryRowToEveryRank:
    """Sends every row to every rank, so that sizes follow from the counts and not the routing."""

    exchanges = True

    def __init__(self, placement: Placement, transport: Transport) -> None:
        self.placement, self.transport = placement, transport
        self.team = transport.team(placement) if placement.home_ranks > 1 else Solo()

    def dispatch(self, rows: Tensor, counts: list[int]) -> Tensor:
        return self.transport.share(rows, counts)

    def combine(self, results: Tensor, counts: list[int]) -> Tensor:
        rank, ranks = self.placement.rank, self.placement.ranks
        return self.transport.exchange(results, counts, [counts[rank]] * ranks)

    def join_columns(self, part: Tensor, counts: list[int], columns: int) -> Tensor:
        if not any(counts):
            return part.new_empty(0, columns)
        rows, widths = counts[self.placement.rank], list(map(len, self.placement.shares(columns)))
        sent, received = [n * part.shape[1] for n in counts], [rows * each for each in widths]
        parts = self.transport.exchange(part.view(-1, 1), sent, received)
        del part  # or the logits would be held three times
        pieces = zip(torch.split(parts, received), widths, strict=True)
        return torch.cat([piece.view(rows, width) for piece, width in pieces], dim=1)


class SummedInTransit(EveryRowToEveryRank):
    """With equal counts, as in a bucket, no rank copies its rows or holds the others' results.

    The results are integers, so the order in which a collective adds them changes no bit.
    """

    def __init__(self, placement: Placement, transport: ReducingTransport) -> None:
        super().__init__(placement, transport)
        self._reducing = transport

    def dispatch(self, rows: Tensor, counts: list[int]) -> Tensor:
        if min(counts) == max(counts) > 0:
            return self._reducing.gather(rows)
        return super().dispatch(rows, counts)

    def combine(self, results: Tensor, counts: list[int]) -> Tensor:
        if min(counts) == max(counts) > 0:
            return self._reducing.sum_share(results)
        return super().combine(results, counts)
