"""Routing, grouped experts and their fixed-point sum. A *choice* is one of a row's top-k.

Which rows meet an expert is known only on the device, so no grid or buffer depends on it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import ceil_div, launch, power_of_two
from paceline.kernels.gpu.matmul import multiply_tile, tile_for
from paceline.kernels.gpu.picks import id_of, rank_keys
from paceline.kernels.interface import sizes
from paceline.kernels.interface.backend import Matrix, Routing

_FIXED_POINT_SCALE = tl.constexpr(sizes.FIXED_POINT_SCALE)
_FIXED_POINT_UNIT = tl.constexpr(1 / sizes.FIXED_POINT_SCALE)
_TERM_LIMIT = tl.constexpr(sizes.TERM_LIMIT)
_SCAN = tl.constexpr(1024)
_MOST_PROGRAMS_PER_EXPERT = 4


@triton.jit
def route(
    logits: tl.tensor,
    padding: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(logits + row * SIZE + ids, ids < SIZE, -float("inf"))
    keys = tl.where(ids < SIZE, rank_keys(values, ids), -1)
    places = tl.full((BLOCK,), TOP_K, tl.int32)
    for place in range(TOP_K):
        best = ids == id_of(tl.max(keys))
        places, keys = tl.where(best, place, places), tl.where(best, -1, keys)
    chosen = places < TOP_K
    mass = tl.exp(values - tl.max(values))
    if RENORMALISE:
        mass = tl.where(chosen, mass, 0.0)
    if padding is not None:
        ids = tl.where(tl.load(padding + row) != 0, -1, ids)
    tl.store(experts + row * TOP_K + places, ids, chosen)
    tl.store(weights + row * TOP_K + places, mass / tl.sum(mass), chosen)


@triton.jit(do_not_specialize=["first", "rows"])
def _group(
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """Lists the choices that name this program's expert. A row names it at most once."""
    expert, count = tl.program_id(0), 0
    for start in range(0, rows * TOP_K, _SCAN):
        choices = start + tl.arange(0, _SCAN)
        named = (tl.load(experts + choices, choices < rows * TOP_K, -1) == first + expert).to(
            tl.int32
        )
        tl.store(members + expert * rows + count + tl.cumsum(named, 0) - 1, choices, named != 0)
        count += tl.sum(named)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["first", "local", "rows", "by_choice"])
def _grouped(
    x: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    first: tl.tensor,
    local: tl.tensor,
    rows: tl.tensor,
    by_choice: tl.tensor,
    CHOICES_PER_X: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    if by_choice != 0:
        # With fewer choices than experts, each expert is run by the first choice that names it.
        expert = tl.load(experts + tl.program_id(2)) - first
        if (expert < 0) | (expert >= local):
            return
        if tl.load(members + expert * rows) != tl.program_id(2):
            return
    count = tl.load(counts + expert)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    line = expert.to(tl.int64) * (OUTPUTS * (1 + GATED))
    for start in range(tl.program_id(0) * TILE_ROWS, count, tl.num_programs(0) * TILE_ROWS):
        places = start + tl.arange(0, TILE_ROWS)
        choices = tl.load(members + expert * rows + tl.minimum(places, count - 1))
        read = choices // CHOICES_PER_X
        tile = multiply_tile(
            x,
            read,
            stack,
            scales,
            line,
            outputs,
            FORMAT,
            GROUP,
            OUTPUTS,
            INPUTS,
            GATED,
            TILE_INPUTS,
        )
        inside = (places < count)[None, :] & (outputs < OUTPUTS)[:, None]
        tl.store(out + choices.to(tl.int64)[None, :] * OUTPUTS + outputs[:, None], tile, inside)


@triton.jit(do_not_specialize=["first", "local"])
def _sum_terms(
    results: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    first: tl.tensor,
    local: tl.tensor,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total, misfits = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int32)
    for place in tl.static_range(TOP_K):
        choice = row * TOP_K + place
        expert = tl.load(experts + choice) - first
        own = (expert >= 0) & (expert < local)
        term = tl.load(results + choice * SIZE + at, at < tl.where(own, SIZE, 0), 0.0)
        term *= tl.load(weights + choice, own, 0.0)
        fits = tl.abs(term) < _TERM_LIMIT
        total += (tl.where(fits, term, 0.0) * _FIXED_POINT_SCALE).to(tl.int64)
        misfits = tl.where(fits, misfits, 1)
    tl.store(sums + row * (SIZE + 1) + at, total, at < SIZE)
    tl.store(sums + row * (SIZE + 1) + SIZE, tl.max(misfits))


@triton.jit
def add_sums(
    sums: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total, misfits = tl.zeros((BLOCK,), tl.int64), tl.zeros((), tl.int64)
    for part in range(PARTS):
        part_at = sums + (part * tl.num_programs(0) + row) * (SIZE + 1)
        total += tl.load(part_at + at, at < SIZE, 0)
        misfits += tl.load(part_at + SIZE)
    factor = tl.where(misfits != 0, float("nan"), scale)
    added = total.to(tl.float32) * _FIXED_POINT_UNIT * factor
    out = residual + row * SIZE + at
    tl.store(out, tl.load(out, at < SIZE) + added, at < SIZE)


def apply_experts(
    x: Tensor, routing: Routing, first: int, gate_up: Matrix, down: Matrix, shared: int
) -> Tensor:
    (rows, top_k), local, size = routing.experts.shape, down.count, down.outputs
    members = x.new_empty(local, rows, dtype=torch.int32)
    counts = x.new_empty(local, dtype=torch.int32)
    inner = x.new_empty(rows * top_k, down.inputs)
    results = x.new_empty(rows * top_k, size, dtype=torch.float32)
    sums = x.new_empty(rows, size + 1, dtype=torch.int64)
    if rows == 0:
        return sums
    launch(_group, (local,), routing.experts, members, counts, first, rows, top_k)
    by_choice = int(rows * top_k < local)
    grouping = routing.experts, members, counts, first, local, rows, by_choice
    for source, matrix, out, per_x in (x, gate_up, inner, top_k), (inner, down, results, 1):
        # An expert meets a small share of the rows.
        tile = tile_for(matrix, rows // 8, shared)
        grid = (
            min(ceil_div(rows, tile["TILE_ROWS"]), _MOST_PROGRAMS_PER_EXPERT),
            ceil_div(matrix.outputs, tile["TILE_OUTPUTS"]),
            min(rows * top_k, local),
        )
        launch(_grouped, grid, source, matrix.data, matrix.scales, out, *grouping, per_x, **tile)
    terms = results, routing.experts, routing.weights, sums, first, local
    launch(_sum_terms, (rows,), *terms, top_k, size, power_of_two(size), num_warps=8)
    return sums
