"""Keeps the experts that the rows choose, for the requests that ask.

In every layout, every rank learns the choices of all the homes' rows.
"""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import Limits, RoutedExpertsShape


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
