"""Reads compressed-tensors checkpoints: FP8, NVFP4, MXFP4 and int4.

A matrix's own tensors say which of the config's schemes it has.
"""

import torch

from paceline.kernels.interface.weights import Weights, unpack_nibbles
from paceline.worker.config.stored.compressed_tensors import CompressedTensors
from paceline.worker.weights.readers.floats import (
    activation_scales,
    read_fp8,
    read_mxfp4,
    read_nvfp4,
)
from paceline.worker.weights.readers.integers import group_count, int4_weights
from paceline.worker.weights.readers.reader import Wanted, finite


def read_compressed_tensors(config: CompressedTensors, wanted: Wanted) -> Weights:
    tensors, name = wanted.tensors, wanted.name
    packed, scale = f"{name}_packed", f"{name}_scale"
    tensors.set_aside(f"{name}_shape", *activation_scales(wanted))
    if packed not in tensors:
        in_blocks = config.has_blocks and scale in tensors and not _is_by_row(wanted, scale)
        return read_fp8(wanted, scale, in_blocks=in_blocks)
    if (divisor := f"{name}_global_scale") in tensors:
        return read_nvfp4(wanted, packed, finite(divisor, 1 / wanted.for_each_row(divisor)))
    if tensors.peek(packed).dtype is torch.uint8:
        values = wanted.by_row(packed, wanted.shape[-1] // 2, torch.uint8)
        return read_mxfp4(wanted, values, scale)
    return _read_int4(config.int4_group_sizes or [-1], wanted)


def _is_by_row(wanted: Wanted, scale: str) -> bool:
    return wanted.tensors.shape_of(scale) in ((), (1,), (*wanted.shape[:-1], 1))


def _read_int4(sizes: list[int], wanted: Wanted) -> Weights:
    (*stack, rows, inputs), tensors, name = wanted.shape, wanted.tensors, wanted.name
    found = tensors.shape_of(scale := f"{name}_scale")[-1:]
    size = next((each for each in sizes if (group_count(inputs, each),) == found), sizes[0])
    scales, zeros = finite(scale, wanted.by_row(scale, groups := group_count(inputs, size))), None
    if (zero := f"{name}_zero_point") in tensors:
        words = tensors.read(zero, (*stack, -(-rows // 8), groups), [torch.int32])
        zeros = unpack_nibbles(words.mT).mT[..., :rows, :][wanted.keep]
    values = wanted.by_row(f"{name}_packed", -(-inputs // 8), torch.int32).view(torch.uint8)
    return int4_weights(wanted, values, scales, zeros, size, f"{name}_g_idx")
