"""Seeded inputs that are equal on every device, and that every 16-bit type holds."""

import zlib
from collections.abc import Iterable
from itertools import pairwise
from math import prod

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Norm
from paceline.kernels.interface.formats import FP16, WeightFormat
from paceline.kernels.interface.quantization import stand_in
from paceline.kernels.interface.weights import Weights

# Drawing every value of a large tensor would take seconds. With a prime period, no rows are alike.
_PERIOD = 262_139
_FIRST_SPANS = 0, 1, 4, 8


def noise(
    name: str,
    shape: tuple[int, ...],
    device: torch.device,
    deviation: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    count, generator = prod(shape), torch.Generator().manual_seed(zlib.crc32(name.encode()))
    drawn = torch.randn(min(count, _PERIOD), generator=generator) * deviation
    period = drawn.bfloat16().to(device, dtype)
    return period.repeat(-(-count // _PERIOD))[:count].view(shape)


def weights(name: str, shape: tuple[int, ...], kind: WeightFormat, device: torch.device) -> Weights:
    dtype = torch.float16 if kind == FP16 else torch.bfloat16
    values = noise(name, shape, device, shape[-1] ** -0.5, dtype)
    return stand_in(values, kind) if kind.group else Weights.of_floats(values)


def norm(shape: tuple[int, ...], device: torch.device) -> Norm:
    return Norm(1 + noise("norm", shape, device, 0.1), 1e-6)


def ints(values: Iterable[int], device: torch.device) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def take(tensor: Tensor, rows: range) -> Tensor:
    """A copy: a kernel may overwrite it, and Triton compiles anew for an unaligned address."""
    return tensor[rows.start : rows.stop].clone()


def spans_of(rows: int) -> list[range]:
    """The rows of each sequence in a batch: a decode, two verifies and a prefill chunk."""
    starts = [start for start in _FIRST_SPANS if start < rows]
    return [range(*ends) for ends in pairwise([*starts, rows])]


def within(span: range, rows: range) -> range:
    """Those of `rows` that are in the span, counted from its start."""
    first, stop = (min(max(end - span.start, 0), len(span)) for end in (rows.start, rows.stop))
    return range(first, stop)
