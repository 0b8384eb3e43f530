"""A reader for each checkpoint format: from its tensors on disk to one `Weights`."""

from collections.abc import Callable

import torch
from torch import Tensor

from paceline.kernels.interface.formats import FP8
from paceline.kernels.interface.weights import Weights
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.quantization import BlockFp8, CheckpointFormat
from paceline.worker.weights.tensors import FLOATS, TensorFiles

Reader = Callable[[TensorFiles, str, tuple[int, ...], slice], Weights]
"""Takes a matrix's or a stack's name and shape, and the part of its first dimension to keep.

It checks the whole, and touches only that part.
"""


def read_floats(tensors: TensorFiles, name: str, shape: tuple[int, ...], keep: slice) -> Weights:
    return Weights.of_floats(tensors.read(name, shape)[keep])


def _read_block_fp8(
    tensors: TensorFiles, name: str, shape: tuple[int, ...], keep: slice
) -> Weights:
    values = tensors.read(name, shape, (*FLOATS, torch.float8_e4m3fn))[keep]
    if values.dtype in FLOATS:
        return Weights.of_floats(values)
    if _holds_nan(values):
        raise StartupError(f"tensor {name} holds NaN")
    scales = tensors.read(f"{name}_scale_inv", (*shape[:-2], *map(FP8.groups, shape[-2:]))).float()
    if not scales.isfinite().all():
        raise StartupError(f"tensor {name}_scale_inv is not finite")
    # A scale covers a square block, and the backends want one for each of its rows.
    blocks = torch.arange(shape[-2]) // FP8.group
    return Weights(FP8, values, scales[keep][:, blocks] if len(shape) > 2 else scales[blocks[keep]])


def _holds_nan(fp8: Tensor) -> bool:
    """The kernels would read its two codes as numbers."""
    return fp8.numel() > 0 and bool(
        fp8.view(torch.int8).max() == 0x7F or fp8.view(torch.uint8).max() == 0xFF
    )


_READERS: dict[type, Reader] = {BlockFp8: _read_block_fp8}


def reader_for(stored: CheckpointFormat) -> Reader:
    return _READERS[type(stored)] if stored else read_floats
