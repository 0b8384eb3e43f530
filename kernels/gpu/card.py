"""What the kernels must know of a kind of GPU, and of the compiler for it."""

from dataclasses import dataclass

import triton
from packaging.version import Version
from triton.backends.nvidia.compiler import get_ptxas

_DATA_CENTRE = 80, 90, 100  # A100, H100 and B200, which have more shared memory


@dataclass(frozen=True)
class Card:
    """None of this changes an order of addition."""

    capability: int  # 90 for sm_90
    shared_bytes: int
    # Whether weights that are widened in registers may feed a pipelined multiply.
    pipelines_widening: bool

    @classmethod
    def of(cls, capability: int) -> "Card":
        shared_bytes = (160 if capability in _DATA_CENTRE else 96) << 10
        return cls(capability, shared_bytes, capability != 90 or _keeps_wgmma_registers())


def assembler_version(capability: int) -> str:
    return str(get_ptxas(capability).version)


def _keeps_wgmma_registers() -> bool:
    """An older ptxas may overwrite a wgmma's operand while it runs, which gives wrong sums.

    https://github.com/triton-lang/triton/issues/9433
    """
    new_triton = Version(triton.__version__).release >= (3, 9)
    return new_triton and Version(assembler_version(90)) >= Version("13.3")
