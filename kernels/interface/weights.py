"""Weights as every backend takes them, before it packs them in a layout of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.kernels.interface.formats import BF16, FP8, FP16, FP32, INT8, WeightFormat

_FLOATS = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}
_TYPES = {INT8: torch.int8, FP8: torch.float8_e4m3fn} | {f: t for t, f in _FLOATS.items()}


@dataclass(frozen=True)
class Weights:
    """A matrix, or a stack of them."""

    format: WeightFormat
    values: Tensor  # [outputs, inputs] or [count, outputs, inputs]
    scales: Tensor | None = None  # as `values`, but with one column for each group

    def __post_init__(self) -> None:
        if self.values.dtype is not _TYPES[self.format]:
            raise TypeError(f"{self.format.name} weights cannot be {self.values.dtype}")
        *rows, inputs = self.values.shape
        wanted = (*rows, self.format.groups(inputs)) if self.format.group else None
        if wanted != (None if self.scales is None else self.scales.shape):
            raise ValueError(f"these weights need scales of shape {wanted}")

    @classmethod
    def of_floats(cls, values: Tensor) -> "Weights":
        return cls(_FLOATS[values.dtype], values)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The count, rows and inputs."""
        *count, rows, inputs = self.values.shape
        return (*count, 1)[0], rows, inputs

    def select(self, rows: Callable[[Tensor], Tensor]) -> "Weights":
        """`rows` may pick and reorder rows, and must leave the last dimension alone."""
        scales = None if self.scales is None else rows(self.scales).contiguous()
        return Weights(self.format, rows(self.values).contiguous(), scales)
