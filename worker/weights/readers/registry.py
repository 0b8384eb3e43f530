"""Lists the reader of each checkpoint format.

A format is a `StoredFormat` in worker/config/stored, which reads its part of config.json, and a
`Reader`, which turns one matrix's tensors into `Weights`. A new one takes a case in `reader_for`,
and a name in `stored_names` if it renames a matrix's tensor.
"""

from functools import partial

from paceline.worker.config.stored.compressed_tensors import CompressedTensors
from paceline.worker.config.stored.floats import BlockFp8, Fp8, ModelOpt, Mxfp4
from paceline.worker.config.stored.format import StoredFormat
from paceline.worker.config.stored.integers import AutoRound, Awq, Gptq
from paceline.worker.weights.readers.compressed_tensors import read_compressed_tensors
from paceline.worker.weights.readers.floats import (
    read_block_fp8,
    read_modelopt,
    read_mxfp4_blocks,
    read_tensor_fp8,
)
from paceline.worker.weights.readers.integers import (
    read_auto_round,
    read_awq,
    read_gptq,
)
from paceline.worker.weights.readers.reader import Reader, read_floats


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


def stored_names(name: str) -> list[str]:
    """Returns the names that any format may give to the matrix that is `name` in 16 bits."""
    return [name, f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('weight')}qweight"]
