"""Weights as every backend takes them, before it packs them in a layout of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.kernels.interface.formats import BF16, FP8, FP16, FP32, INT8, WeightFormat

_FLOATS = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}
_TYPES = {INT8: torch.int8, FP8: torch.float8_e4m3fn} | {f: t for t, f in _FLOATS.items()}
SCALE_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,
}


@dataclass(frozen=True)
class Weights:
    """A matrix, or a stack of them.

    In 4 bits a byte holds two inputs, the first in its low half, and a weight is its code's
    value times its group's scale times its row's factor. No E4M3 scale is negative.
    """

    format: WeightFormat
    values: Tensor  # [outputs, inputs] or [count, outputs, inputs]
    scales: Tensor | None = None  # as `values`, but with one column for each group
    zeros: Tensor | None = None  # as `scales`
    factors: Tensor | None = None  # as `values`, but with one column
    # The input that each column meets, if the columns are sorted by group. [inputs] for each matrix
    order: Tensor | None = None

    def __post_init__(self) -> None:
        kind, rows, inputs = self.format, self.values.shape[:-1], self.shape[2]
        if self.values.dtype is not (torch.uint8 if kind.bits == 4 else _TYPES[kind]):
            raise TypeError(f"{kind.name} weights cannot be {self.values.dtype}")
        groups = (*rows, kind.groups(inputs)) if kind.group else None
        for name, shape, dtype in (
            ("scales", groups, SCALE_TYPES[kind.scale]),
            ("zeros", groups if kind.has_zeros else None, torch.uint8),
            ("factors", (*rows, 1) if kind.bits == 4 else None, torch.float32),
            ("order", None if self.order is None else (*rows[:-1], inputs), torch.int32),
        ):
            part = getattr(self, name)
            if (None if part is None else (part.shape, part.dtype)) != (shape and (shape, dtype)):
                raise ValueError(f"these weights need {name} of shape {shape}, in {dtype}")

    @classmethod
    def of_floats(cls, values: Tensor) -> "Weights":
        return cls(_FLOATS[values.dtype], values)

    @classmethod
    def joined(
        cls, parts: Sequence["Weights"], how: Callable[[list[Tensor]], Tensor], order: Tensor | None
    ) -> "Weights":
        """The parts must have one format."""
        columns = zip(*(part.by_row for part in parts), strict=True)
        values, *rest = (None if each[0] is None else how(list(each)) for each in columns)
        assert values is not None
        return cls(parts[0].format, values, rest[0], rest[1], rest[2], order)

    @property
    def by_row(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.values, self.scales, self.zeros, self.factors

    @property
    def shape(self) -> tuple[int, int, int]:
        """The count, rows and inputs."""
        *count, rows, columns = self.values.shape
        return (*count, 1)[0], rows, columns * (2 if self.format.bits == 4 else 1)

    def select(self, rows: Callable[[Tensor], Tensor]) -> "Weights":
        """`rows` may pick and reorder rows, or a stack's matrices, but leaves the columns alone."""
        order = self.order if self.order is None or self.order.ndim == 1 else rows(self.order)
        return self.joined([self], lambda each: rows(each[0]).contiguous(), order)


def pack_nibbles(codes: Tensor) -> Tensor:
    """From a byte for each code."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    """A byte for each code, the lowest first, from bytes or wider words."""
    pairs = packed.flatten().contiguous().view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1)
    return codes.view(*packed.shape[:-1], 2 * packed.itemsize * packed.shape[-1])
