"""Rows of activations times weights, on tensor cores, summed in fp32.

Weights take the tensor core's long side and rows its short one, so every tile shape uses the same
kind of instruction, and each output is one chain over the inputs, 16 at a time. The inputs are
never split among programs. 8-bit weights are scaled to 16 bits as each tile is loaded.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import ceil_div, launch, power_of_two
from paceline.kernels.interface.backend import Matrix


def format_of(matrix: Matrix) -> dict[str, Any]:
    return {"FORMAT": matrix.format.name, "GROUP": matrix.format.group}


def tile_for(matrix: Matrix, rows: int, shared_bytes: int) -> dict[str, Any]:
    """Few rows get small, deeply pipelined tiles, as they only wait for memory."""
    tile_rows = min(max(power_of_two(rows), 16), 128)
    outputs, inputs = 128 if tile_rows == 128 else 64, 128 if tile_rows <= 32 else 64
    stage_bytes = 2 * inputs * (tile_rows + outputs)
    return {
        **format_of(matrix),
        "OUTPUTS": matrix.outputs,
        "INPUTS": matrix.inputs,
        "GATED": matrix.gated,
        "TILE_ROWS": tile_rows,
        "TILE_OUTPUTS": outputs // (1 + matrix.gated),
        "TILE_INPUTS": inputs,
        "num_warps": outputs // 16,
        "num_stages": min(shared_bytes // stage_bytes, 4),
    }


@triton.jit
def widen(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The fp32 values of a format's bytes, before their scales."""
    if FORMAT == "fp8":
        # E4M3 is fp16 with a shorter exponent, so moving its bits gives a 256th of its value.
        bits = codes.to(tl.uint8, bitcast=True).to(tl.uint16)
        halves = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:  # noqa: RET505, as Triton would compile what follows a return
        return codes.to(tl.float32)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    first_line: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows]. Every one of `rows` must exist."""
    lines = tl.minimum(outputs, OUTPUTS - 1)
    if GATED:
        lines = tl.interleave(lines, lines + OUTPUTS)
    lines, k = first_line + lines.to(tl.int64), tl.arange(0, TILE_INPUTS)
    x_at = x + rows.to(tl.int64)[None, :] * INPUTS + k[:, None]
    weights_at = weights + lines[:, None] * INPUTS + k
    sums = tl.zeros((lines.shape[0], rows.shape[0]), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        inside = k < (TILE_INPUTS if INPUTS % TILE_INPUTS == 0 else INPUTS - start)
        values = tl.load(x_at + start, inside[:, None], 0.0)
        tile = tl.load(weights_at + start, inside[None, :], 0)
        if GROUP:  # a tile's inputs lie in one group
            by = tl.load(scales + lines * tl.cdiv(INPUTS, GROUP) + start // GROUP)
            tile = (widen(tile, FORMAT) * by[:, None]).to(values.dtype)
        sums = tl.dot(tile, values, sums)
    if GATED:
        gates, ups = tl.split(sums.reshape(outputs.shape[0], 2, rows.shape[0]).permute(0, 2, 1))
        sums = gates / (1 + tl.exp(-gates)) * ups
    return sums


@triton.jit(do_not_specialize=["row_count"])
def _linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    scale: tl.tensor,
    ADD: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    read = tl.minimum(rows, row_count - 1)
    tile = multiply_tile(
        x, read, weights, scales, 0, outputs, FORMAT, GROUP, OUTPUTS, INPUTS, GATED, TILE_INPUTS
    )
    tile *= scale
    at = out + rows.to(tl.int64)[None, :] * OUTPUTS + outputs[:, None]
    inside = (rows < row_count)[None, :] & (outputs < OUTPUTS)[:, None]
    if ADD:
        tile += tl.load(at, inside)
    tl.store(at, tile, inside)


def linear(x: Tensor, matrix: Matrix, scale: float, out: Tensor, add: bool, shared: int) -> None:
    tile = tile_for(matrix, len(x), shared)
    grid = ceil_div(len(x), tile["TILE_ROWS"]), ceil_div(matrix.outputs, tile["TILE_OUTPUTS"])
    launch(_linear, grid, x, matrix.data, matrix.scales, out, len(x), float(scale), add, **tile)
