"""Kernels with one program for each row, so that no row can affect another."""

import triton
import triton.language as tl

from paceline.kernels.gpu.widening import load_nibbles, widen


@triton.jit
def embed(
    table: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    line = tl.load(tokens + row).to(tl.int64)
    if factors is not None:
        lines, start = line + tl.arange(0, 1), tl.program_id(1)  # which is 0
        values = load_nibbles(
            table, scales, zeros, factors, lines, start, FORMAT, GROUP, SIZE, BLOCK
        ).reshape(BLOCK)
    else:
        values = tl.load(table + line * SIZE + at, at < SIZE)
        if GROUP:
            by = tl.load(scales + line * tl.cdiv(SIZE, GROUP) + at // GROUP, at < SIZE)
            values = widen(values, FORMAT) * by
    columns = at if order is None else tl.load(order + at, at < SIZE)
    tl.store(out + row * SIZE + columns, values.to(tl.float32) * scale, at < SIZE)


@triton.jit
def rotation(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + at, at < SIZE, 0.0)
    tl.store(out + row * 2 * SIZE + at, tl.cos(angles), at < SIZE)
    tl.store(out + row * 2 * SIZE + SIZE + at, tl.sin(angles), at < SIZE)


@triton.jit
def norm_heads(
    x: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at, inside = tl.program_id(1) * SIZE + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < SIZE
    head = x + tl.program_id(0).to(tl.int64) * WIDTH + FIRST + at
    values = tl.load(head, inside, 0.0)
    scale = 1 / tl.sqrt(tl.sum(values * values) / SIZE + epsilon)
    tl.store(head, values * scale * tl.load(weights + at, inside), inside)


@triton.jit
def gate(
    x: tl.tensor,
    gates: tl.tensor,
    GATES: tl.constexpr,
    SILU: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    by = tl.load(gates + row * GATES + at % GATES)
    factor = (by if SILU else 1.0) / (1 + tl.exp(-by))
    tl.store(x + row * SIZE + at, tl.load(x + row * SIZE + at, at < SIZE) * factor, at < SIZE)


@triton.jit
def soft_cap(x: tl.tensor, limit: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = x + tl.program_id(0).to(tl.int64) * SIZE + at
    grown = tl.exp(tl.load(own, at < SIZE) * (2 / limit))
    tl.store(own, limit - 2 * limit / (grown + 1), at < SIZE)
