"""Multiplies rows of activations by weights on tensor cores, and sums in fp32.

Weights take the tensor core's long side and rows its short one, so every tile shape uses the same
kind of instruction, 16 inputs at a time. Narrow weights are scaled to 16 bits as a tile loads.

A matrix with too few outputs to fill a GPU may have its inputs cut into *parts*, by its shape
alone. Each part is one chain, and the parts are added in order: by one program in a large batch,
and in a small one by the kernel that reads the result, so that each part has programs of its own.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.device_functions import load_nibbles, widen
from paceline.kernels.gpu.launching import Card, ceil_div, launch, power_of_two
from paceline.kernels.interface.backend import Matrix

_FULL_GRID = 128  # about one program for each multiprocessor
_MOST_PARTS, _LEAST_PART = 8, 256


def format_of(matrix: Matrix) -> dict[str, Any]:
    return {"FORMAT": matrix.format.name, "GROUP": matrix.format.group}


def tile_for(matrix: Matrix, rows: int, card: Card) -> dict[str, Any]:
    """Few rows get small, deeply pipelined tiles, as they only wait for memory."""
    tile_rows = min(max(power_of_two(rows), 16), 128)
    outputs, inputs = 128 if tile_rows == 128 else 64, 128 if tile_rows <= 32 else 64
    stages = min(card.shared_bytes // (2 * inputs * (tile_rows + outputs)), 4)
    return {
        **format_of(matrix),
        "OUTPUTS": matrix.outputs,
        "INPUTS": matrix.inputs,
        "GATE": matrix.gate and tuple(matrix.gate),
        "TILE_ROWS": tile_rows,
        "TILE_OUTPUTS": outputs // (2 if matrix.gated else 1),
        "TILE_INPUTS": inputs,
        "num_warps": outputs // 16,
        "num_stages": stages if card.pipelines_widening or not matrix.format.group else 1,
    }


def parts_of(matrix: Matrix) -> int:
    parts, programs = 1, ceil_div(matrix.outputs, 64)
    while (
        parts < _MOST_PARTS
        and 2 * parts * programs <= _FULL_GRID
        and matrix.inputs % (2 * parts * _LEAST_PART) == 0
    ):
        parts *= 2
    return parts


@triton.jit
def _apply_gate(
    gates: tl.tensor,
    ups: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    if LIMIT < 1e38:  # NaN passes it
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        ups = tl.where(ups > LIMIT, LIMIT, tl.where(ups < -LIMIT, -LIMIT, ups))
    bent = gates * (SLOPE + CUBIC * gates * gates) if CUBIC != 0 else gates * SLOPE
    return gates / (1 + tl.exp(-bent)) * (ups + SHIFT)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    first_line: tl.tensor,
    outputs: tl.tensor,
    part: tl.tensor,
    PARTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns [outputs, rows], over one part of the inputs. All of `rows` must exist."""
    GATED: tl.constexpr = GATE is not None
    lines = tl.minimum(outputs, OUTPUTS - 1)
    if GATED:
        lines = tl.interleave(lines, lines + OUTPUTS)
    lines, k = first_line + lines.to(tl.int64), tl.arange(0, TILE_INPUTS)
    x_at = x + rows.to(tl.int64)[None, :] * INPUTS + k[:, None]
    weights_at = weights + lines[:, None] * INPUTS + k
    sums = tl.zeros((lines.shape[0], rows.shape[0]), tl.float32)
    for done in range(0, INPUTS // PARTS, TILE_INPUTS):
        start = part * (INPUTS // PARTS) + done
        inside = k < (TILE_INPUTS if INPUTS % TILE_INPUTS == 0 else INPUTS - start)
        if order is None:
            values = tl.load(x_at + start, inside[:, None], 0.0)
        else:
            own = order + first_line // (OUTPUTS * (2 if GATED else 1)) * INPUTS
            moves = tl.load(own + start + k, inside, 0) - k
            values = tl.load(x_at + moves[:, None], inside[:, None], 0.0)
        if factors is not None:
            tile = load_nibbles(
                weights, scales, zeros, factors, lines, start, FORMAT, GROUP, INPUTS, TILE_INPUTS
            ).to(values.dtype)
        else:
            tile = tl.load(weights_at + start, inside[None, :], 0)
            if GROUP:  # a tile's inputs lie in one group
                by = tl.load(scales + lines * tl.cdiv(INPUTS, GROUP) + start // GROUP)
                tile = (widen(tile, FORMAT) * by[:, None]).to(values.dtype)
        sums = tl.dot(tile, values, sums)
    if bias is not None:
        sums += tl.where(part == 0, tl.load(bias + lines), 0.0)[:, None]
    if GATED:
        gates, ups = tl.split(sums.reshape(outputs.shape[0], 2, rows.shape[0]).permute(0, 2, 1))
        sums = _apply_gate(gates, ups, GATE[0], GATE[1], GATE[2], GATE[3])
    return sums


@triton.jit(do_not_specialize=["row_count"])
def _linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    scale: tl.tensor,
    ADD: tl.constexpr,
    PARTS: tl.constexpr,
    APART: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    read, own = tl.minimum(rows, row_count - 1), tl.program_id(2)
    tile = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for part in range(1 if APART else PARTS):
        tile += multiply_tile(
            x, read, weights, scales, zeros, factors, order, bias, 0, outputs, own + part,
            PARTS, FORMAT, GROUP, OUTPUTS, INPUTS, GATE, TILE_INPUTS,
        )  # fmt: skip
    tile *= scale
    corner = out + (own * row_count + tl.program_id(0) * TILE_ROWS).to(tl.int64) * OUTPUTS
    at = corner + (tl.arange(0, TILE_ROWS)[None, :] * OUTPUTS + outputs[:, None])
    inside = (rows < row_count)[None, :] & (outputs < OUTPUTS)[:, None]
    if ADD:
        tile += tl.load(at, inside)
    tl.store(at, tile, inside)


@triton.jit(do_not_specialize=["row_count"])
def _linear_heads(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    rows, head = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(2)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    own = tl.minimum(rows, row_count - 1) * HEADS + head
    tile = multiply_tile(
        x, own, weights, scales, zeros, factors, order, bias, head * OUTPUTS, outputs, 0,
        1, FORMAT, GROUP, OUTPUTS, INPUTS, GATE, TILE_INPUTS,
    )  # fmt: skip
    inside = (rows < row_count)[None, :] & (outputs < OUTPUTS)[:, None]
    tl.store(out + own.to(tl.int64)[None, :] * OUTPUTS + outputs[:, None], tile, inside)


def by_head(x: Tensor, stack: Matrix, card: Card) -> Tensor:
    """Multiplies each head by its matrix. The result has 16 bits, as it feeds another product."""
    out, tile = x.new_empty(len(x), stack.count * stack.outputs), tile_for(stack, len(x), card)
    grid = ceil_div(len(x), tile["TILE_ROWS"]), ceil_div(stack.outputs, tile["TILE_OUTPUTS"])
    launch(_linear_heads, (*grid, stack.count), x, *stack.tensors, out, len(x), stack.count, **tile)
    return out


@triton.jit
def sum_of_parts(
    products: tl.tensor,
    parts: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PITCH: tl.constexpr,
) -> tl.tensor:
    """Adds up what `Product.in_parts` gave, in a kernel that has a program for each row."""
    at, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(8):
        row = (part * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
        total += tl.load(products + row * PITCH + at, at < tl.where(part < parts, SIZE, 0), 0.0)
    return total


class Product:
    """Some rows times a matrix, yet to be launched. A matrix must always be cut alike."""

    def __init__(self, x: Tensor, matrix: Matrix, card: Card, *, cut: bool = False) -> None:
        self._x, self._matrix, self._parts = x, matrix, parts_of(matrix) if cut else 1
        self._tile = tile = tile_for(matrix, len(x), card)
        row_tiles = ceil_div(len(x), tile["TILE_ROWS"])
        output_tiles = ceil_div(matrix.outputs, tile["TILE_OUTPUTS"])
        self._grid = row_tiles, output_tiles
        self.is_narrow = self._parts > 1 and 2 * row_tiles * output_tiles <= _FULL_GRID

    def into(self, out: Tensor, scale: float, *, add: bool = False) -> None:
        self._launch(out, scale, add, 1)

    def in_parts(self) -> Tensor:
        """Returns [parts, rows, outputs]. Unless the grid is narrow, they are added up already."""
        parts, x = self._parts if self.is_narrow else 1, self._x
        out = x.new_empty(parts, len(x), self._matrix.outputs, dtype=torch.float32)
        self._launch(out, 1, False, parts)
        return out

    def _launch(self, out: Tensor, scale: float, add: bool, apart: int) -> None:
        x, matrix = self._x, self._matrix
        arguments = x, *matrix.tensors, out, len(x), float(scale), add
        launch(_linear, (*self._grid, apart), *arguments, self._parts, apart > 1, **self._tile)
