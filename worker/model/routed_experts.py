"""Watches which experts the rows choose, for the metrics and for the requests that ask.

In every layout, every rank learns the choices of all the homes' rows.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import Limits, RoutedExpertsShape
from paceline.worker.parallel.placement import Placement


class ExpertLoad:
    """Counts the rows routed to each rank's experts on the device, and never waits for it."""

    def __init__(self, backend: Backend, placement: Placement, experts: int) -> None:
        self._backend = backend
        # The first counts padding, whose expert is -1.
        self._counts = torch.zeros(1 + experts, dtype=torch.int64, device=backend.device)
        self._one = self._counts.new_ones(1)
        self._starts = [1 + share.start for share in placement.shares(experts)]
        self._reported = np.zeros(placement.ranks, np.int64)

    def add(self, choices: list[Tensor]) -> None:
        """Counts all the layers of one step. It may be captured in a graph."""
        counters = torch.cat(choices).view(-1) + 1
        self._counts.index_add_(0, counters, self._one.expand(len(counters)))

    def start_reading(self) -> Callable[[], list[int]]:
        """Returns a function that gives each rank's count since the last reading."""
        download = self._backend.download([self._counts])

        def finish() -> list[int]:
            before, self._reported = (
                self._reported,
                np.add.reduceat(download.get()[0], self._starts),
            )
            return list((self._reported - before).tolist())

        return finish


class RoutingLog:
    """Keeps the experts that each of this home's rows chose in the last pass.

    `rows` never moves, so a captured or recorded pass can write it.
    """

    def __init__(self, backend: Backend, shape: RoutedExpertsShape, limits: Limits) -> None:
        most = limits.max_num_batched_tokens
        self.shape = shape
        self.rows = torch.zeros(
            most, shape.layers, shape.top_k, dtype=torch.int32, device=backend.device
        )

    def write(self, choices: list[Tensor], counts: list[int], home: int) -> None:
        """Overwrites the log from all the MoE layers of one pass, which has all the homes' rows."""
        first, rows = sum(counts[:home]), counts[home]
        self.rows[:rows].copy_(torch.stack([each[first : first + rows] for each in choices], 1))
