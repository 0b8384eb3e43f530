"""A reader for each checkpoint format: from its tensors on disk to one `Weights`.

A matrix's own tensors say which of the config's schemes it has.
"""

from functools import partial

import torch

from paceline.kernels.interface.weights import Weights, unpack_nibbles
from paceline.worker.config.stored.compressed_tensors import CompressedTensors
from paceline.worker.config.stored.floats import BlockFp8, Fp8, ModelOpt, Mxfp4
from paceline.worker.config.stored.format import StoredFormat
from paceline.worker.config.stored.integers import AutoRound, Awq, Gptq
from paceline.worker.weights.readers import floats
from paceline.worker.weights.readers.floats import (
    read_block_fp8,
    read_modelopt,
    read_mxfp4_blocks,
    read_tensor_fp8,
)
from paceline.worker.weights.readers.integers import (
    group_count,
    int4_weights,
    read_auto_round,
    read_awq,
    read_gptq,
)
from paceline.worker.weights.readers.reader import Reader, Wanted, finite, read_floats


def read_compressed_tensors(config: CompressedTensors, wanted: Wanted) -> Weights:
    tensors, name = wanted.tensors, wanted.name
    packed, scale = f"{name}_packed", f"{name}_scale"
    tensors.set_aside(f"{name}_shape", *floats.activation_scales(wanted))
    if packed not in tensors:
        in_blocks = config.has_blocks and scale in tensors and not _is_by_row(wanted, scale)
        return floats.read_fp8(wanted, scale, in_blocks=in_blocks)
    if (divisor := f"{name}_global_scale") in tensors:
        return floats.read_nvfp4(wanted, packed, finite(divisor, 1 / wanted.for_each_row(divisor)))
    if tensors.peek(packed).dtype is torch.uint8:
        values = wanted.by_row(packed, wanted.shape[-1] // 2, torch.uint8)
        return floats.read_mxfp4(wanted, values, scale)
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


def reader_for(stored: StoredFormat | None) -> Reader:
    match stored:
        case None:
            return read_floats
        case AutoRound():
            return partial(read_auto_round, stored)
        case Awq():
            return partial(read_awq, stored.group_size)
        case BlockFp8():
            return read_block_fp8
        case CompressedTensors():
            return partial(read_compressed_tensors, stored)
        case Fp8():
            return read_tensor_fp8
        case Gptq():
            return partial(read_gptq, stored)
        case ModelOpt():
            return read_modelopt
        case Mxfp4():
            return read_mxfp4_blocks
    raise TypeError(f"{type(stored).__name__} has no reader")
