"""Rows of a matrix on their way from a checkpoint to a backend, with their scales if 8-bit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.proto.system.errors import StartupError


@dataclass(frozen=True)
class Weights:
    name: str  # of the first tensor in it
    values: Tensor
    scales: Tensor | None = None

    def select(self, rows: Callable[[Tensor], Tensor]) -> "Weights":
        """`rows` may pick and reorder rows, and must leave the last dimension alone."""
        scales = None if self.scales is None else rows(self.scales).contiguous()
        return Weights(self.name, rows(self.values).contiguous(), scales)


def join(parts: Sequence[Weights], how: Callable[[list[Tensor]], Tensor] = torch.cat) -> Weights:
    scales = [part.scales for part in parts if part.scales is not None]
    if 0 < len(scales) < len(parts):
        names = (next(p.name for p in parts if (p.scales is None) == side) for side in (0, 1))
        raise StartupError(
            "tensor {} is FP8 and {} is not, but they form one matrix".format(*names)
        )
    if len(parts) == 1 and how is torch.cat:
        return parts[0]
    return Weights(parts[0].name, how([p.values for p in parts]), how(scales) if scales else None)
