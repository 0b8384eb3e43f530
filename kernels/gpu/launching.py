"""How every Triton kernel is launched.

Invariants: nothing is autotuned, and no integer that depends on the batch is specialised on. So
warm-up compiles all there is, and a batch never selects code that adds in another order.
"""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        # Fusion would let the compiler turn a multiply-add into an FMA in one variant only.
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)


def whole_row(size: int) -> dict[str, Any]:
    """The constants of a kernel whose programs each hold `size` values at once."""
    block = power_of_two(size)
    return {"SIZE": size, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def long_row(size: int) -> dict[str, Any]:
    """For a row that may be too long to hold, such as one of logits."""
    return {**whole_row(min(size, 4096)), "SIZE": size}


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
