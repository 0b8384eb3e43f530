"""Decides which rows go to which rank in a step, and how their results come home.

Invariant: every size comes from `counts`, the rows of each rank, which all ranks work out from
the same VerifyCommand. A rank with no rows still takes part.
"""

from typing import Protocol

import torch
from torch import Tensor

from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import ReducingTransport, Transport


class Dispatcher(Protocol):
    """All that a model knows of the other ranks."""

    placement: Placement
    exchanges: bool  # if not, rows and results stay where they are

    def dispatch(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Returns every rank's rows, in order of rank."""

    def combine(self, results: Tensor, counts: list[int]) -> Tensor:
        """Takes integer sums for each dispatched row. Returns ours: each rank's, or the total."""

    def gather_columns(self, part: Tensor, columns: int) -> Tensor:
        """Joins each rank's share of the columns on rank 0. Other ranks get their part back."""

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites the tensor with rank 0's."""


class Alone:
    """Serves a lone rank, or a drafter. It touches no tensor, so it waits for no kernel."""

    placement, exchanges = Placement(), False

    def dispatch(self, rows: Tensor, counts: list[int]) -> Tensor:
        return rows

    def combine(self, results: Tensor, counts: list[int]) -> Tensor:
        return results

    def gather_columns(self, part: Tensor, columns: int) -> Tensor:
        return part

    def broadcast(self, tensor: Tensor) -> None:
        pass


class EveryRowToEveryRank:
    """Sends every row to every rank, so that sizes follow from the counts and not the routing."""

    exchanges = True

    def __init__(self, placement: Placement, transport: Transport) -> None:
        self.placement, self._transport = placement, transport

    def dispatch(self, rows: Tensor, counts: list[int]) -> Tensor:
        return self._transport.share(rows, counts)

    def combine(self, results: Tensor, counts: list[int]) -> Tensor:
        rank, ranks = self.placement.rank, self.placement.ranks
        return self._transport.exchange(results, counts, [counts[rank]] * ranks)

    def gather_columns(self, part: Tensor, columns: int) -> Tensor:
        rows, ranks = len(part), self.placement.ranks
        if rows == 0:
            return part
        sent = [part.numel()] + [0] * (ranks - 1)
        if self.placement.rank:
            self._transport.exchange(part.view(-1, 1), sent, [0] * ranks)
            return part
        sizes = [rows * len(share) for share in self.placement.shares(columns)]
        parts = self._transport.exchange(part.view(-1, 1), sent, sizes)
        return torch.cat([each.view(rows, -1) for each in torch.split(parts, sizes)], dim=1)

    def broadcast(self, tensor: Tensor) -> None:
        self._transport.broadcast(tensor)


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
