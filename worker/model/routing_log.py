"""The experts that each row of the last pass chose. Every rank routes every row, so rank 0 can."""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import Limits, RoutesShape
from paceline.proto.protocol.step_rows import most_captured_rows


class RoutingLog:
    """`rows` never moves, so a captured or recorded pass can write it. Each pass overwrites it."""

    def __init__(self, backend: Backend, shape: RoutesShape, limits: Limits) -> None:
        most = max(limits.max_num_batched_tokens, most_captured_rows(limits) * limits.ranks)
        self.shape = shape
        self.rows = torch.zeros(
            most, shape.layers, shape.top_k, dtype=torch.int32, device=backend.device
        )

    def write(self, choices: list[Tensor]) -> None:
        """Once a pass, for all its MoE layers."""
        self.rows[: len(choices[0])].copy_(torch.stack(choices, 1))
