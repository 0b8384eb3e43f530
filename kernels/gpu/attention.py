"""Ragged paged attention with grouped queries.

Keys are dealt to *lanes* by absolute position, in runs. Each lane has its own running softmax, and
the lanes are merged in order. A small batch gives the lanes to separate programs, so one long
stream fills the GPU; a large one takes them in turn. The arithmetic is the same, as is the tile.
"""

import math
from dataclasses import astuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import launch, power_of_two
from paceline.kernels.interface import sizes
from paceline.kernels.interface.backend import AttentionMetadata, KvCache
from paceline.kernels.interface.masks import CAUSAL, AttentionMask

_BLOCK_ROWS = tl.constexpr(sizes.BLOCK_ROWS)
_TILE = 64  # pairs of a row and a query head
_SEARCH = tl.constexpr(256)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a lane with no keys changes nothing
LANES, RUN = 32, 256
_MOST_SPLIT_ROWS = 128
_ENOUGH_PROGRAMS = 1024


@triton.jit
def _span_of(
    starts: tl.tensor, spans: tl.tensor, index: tl.tensor, GROUP: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The span of a row, or of a tile. Span s's tiles start at starts[s] * GROUP // TILE + s."""
    passed = 0
    for first in range(1, spans + 1, _SEARCH):
        later = first + tl.arange(0, _SEARCH)
        begins = tl.load(starts + later, later <= spans, 0)
        if TILE:
            begins = begins * GROUP // TILE + later
        passed += tl.sum(((later <= spans) & (begins <= index)).to(tl.int32))
    return passed


@triton.jit(do_not_specialize=["spans"])
def _rotate_and_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    blocks: tl.tensor,
    spans: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATED: tl.constexpr,
) -> None:
    row, head, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    inside, low = at < SIZE, at < ROTATED // 2
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    own = tl.load(source + at, inside, 0.0)
    partner = tl.load(source + (at + ROTATED // 2) % ROTATED)
    angle_at = rotation + row * ROTATED + at % (ROTATED // 2)
    turned = own * tl.load(angle_at) + tl.where(low, -partner, partner) * tl.load(
        angle_at + ROTATED // 2
    )
    turned = tl.where(at < ROTATED, turned, own)
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * SIZE + at, turned, inside)
        return
    span = _span_of(starts, spans, row, 0, 0)
    if span == spans:
        return
    position = tl.load(positions + row)
    block = tl.load(blocks + tl.load(table_starts + span) + position // _BLOCK_ROWS).to(tl.int64)
    place = ((block * KV_HEADS + head - HEADS) * _BLOCK_ROWS + position % _BLOCK_ROWS) * SIZE + at
    value = tl.load(source + KV_HEADS * SIZE + at, inside, 0.0).to(values.dtype.element_ty)
    # A tensor core cannot skip a masked value, and 0 times NaN would reach the rows before this
    # one. So a broken value is stored as 0, and its key as NaN.
    sound = tl.min((tl.abs(value.to(tl.float32)) < float("inf")).to(tl.int32)) != 0
    tl.store(keys + place, tl.where(sound, turned, float("nan")), inside)
    tl.store(values + place, tl.where(sound, value, 0.0), inside)


@triton.jit
def _merge(
    peak: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    lane_peak: tl.tensor,
    lane_mass: tl.tensor,
    lane_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, lane_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(lane_peak - higher)
    return higher, mass * old + lane_mass * new, sums * old[:, None] + lane_sums * new[:, None]


@triton.jit(do_not_specialize=["spans"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    blocks: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    lanes: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
    FIRST: tl.constexpr,
    WINDOW: tl.constexpr,
    WHOLE_SPAN: tl.constexpr,
) -> None:
    """Writes `out`, or, if `lanes` is given, each lane's sums, peak and mass."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    span = _span_of(starts, spans, tl.program_id(0), GROUP, TILE)
    if span == spans:
        return
    start = tl.load(starts + span)
    pair_count = (tl.load(starts + span + 1) - start) * GROUP
    first_pair = (tl.program_id(0) - start * GROUP // TILE - span) * TILE
    if first_pair >= pair_count:
        return
    kv_head, at = tl.program_id(1) % KV_HEADS, tl.arange(0, BLOCK)
    columns = tl.program_id(1) // KV_HEADS * COLUMNS + tl.arange(0, COLUMNS)
    real = first_pair + tl.arange(0, TILE) < pair_count
    pairs = tl.minimum(first_pair + tl.arange(0, TILE), pair_count - 1)
    heads = (start + pairs // GROUP) * HEADS + kv_head * GROUP + pairs % GROUP
    query = tl.load(queries + heads[:, None] * SIZE + at, at[None, :] < SIZE, 0.0)
    seen = tl.load(positions + start) + pairs // GROUP + 1
    earliest = seen - WINDOW
    if WHOLE_SPAN:
        seen = tl.zeros_like(seen) + tl.load(positions + start) + pair_count // GROUP
    end, table = tl.max(seen), blocks + tl.load(table_starts + span)
    written = real[:, None] & (columns < SIZE)[None, :]

    peak, mass = tl.full((TILE,), _LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
    sums = tl.zeros((TILE, COLUMNS), tl.float32)
    for lane in range(tl.program_id(2), tl.minimum(tl.cdiv(end, RUN), LANES), tl.num_programs(2)):
        lane_peak, lane_mass = tl.full((TILE,), _LOWEST, tl.float32), tl.zeros_like(mass)
        lane_sums = tl.zeros_like(sums)
        rest = tl.minimum(tl.maximum(end % (LANES * RUN) - lane * RUN, 0), RUN)
        for done in range(0, end // (LANES * RUN) * RUN + rest, TILE_KEYS):
            key_at = (done // RUN * LANES + lane) * RUN + done % RUN + tl.arange(0, TILE_KEYS)
            valid = key_at < end
            if FIRST:
                valid &= key_at >= FIRST
            block = tl.load(table + key_at // _BLOCK_ROWS, valid, 0).to(tl.int64)
            place = ((block * KV_HEADS + kv_head) * _BLOCK_ROWS + key_at % _BLOCK_ROWS) * SIZE
            key = tl.load(keys + place + at[:, None], valid[None, :] & (at < SIZE)[:, None], 0.0)
            scores = tl.where(key_at < seen[:, None], tl.dot(query, key) * scale, -float("inf"))
            if FIRST:
                scores = tl.where(key_at[None, :] >= FIRST, scores, -float("inf"))
            if WINDOW:
                scores = tl.where(key_at >= earliest[:, None], scores, -float("inf"))
            higher = tl.maximum(lane_peak, tl.max(scores, 1))
            kept, weights = tl.exp2(lane_peak - higher), tl.exp2(scores - higher[:, None])
            lane_peak, lane_mass = higher, lane_mass * kept + tl.sum(weights, 1)
            present = valid[:, None] & (columns < SIZE)[None, :]
            value = tl.load(values + place[:, None] + columns, present, 0.0)
            lane_sums = tl.dot(weights.to(value.dtype), value, lane_sums * kept[:, None])
        if lanes is None:
            peak, mass, sums = _merge(peak, mass, sums, lane_peak, lane_mass, lane_sums)
        else:
            record = lanes + (heads * LANES + lane) * (SIZE + 4)
            tl.store(record[:, None] + columns, lane_sums, written)
            tl.store(record + SIZE, lane_peak, real)
            tl.store(record + SIZE + 1, lane_mass, real)
    if lanes is None:
        tl.store(out + heads[:, None] * SIZE + columns, sums / mass[:, None], written)


@triton.jit
def _merge_lanes(
    lanes: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    head = (tl.program_id(0) * HEADS + tl.program_id(1) + tl.arange(0, 1)).to(tl.int64)
    at = tl.arange(0, BLOCK)[None, :]
    peak, mass = tl.full((1,), _LOWEST, tl.float32), tl.zeros((1,), tl.float32)
    sums = tl.zeros((1, BLOCK), tl.float32)
    for lane in range(tl.minimum(tl.load(positions + tl.program_id(0)) // RUN + 1, LANES)):
        record = lanes + (head * LANES + lane) * (SIZE + 4)
        lane_peak, lane_mass = tl.load(record + SIZE), tl.load(record + SIZE + 1)
        lane_sums = tl.load(record[:, None] + at, at < SIZE, 0.0)
        peak, mass, sums = _merge(peak, mass, sums, lane_peak, lane_mass, lane_sums)
    tl.store(out + head[:, None] * SIZE + at, sums / mass[:, None], at < SIZE)


def attention(
    qkv: Tensor,
    rotation: Tensor,
    cache: KvCache,
    metadata: AttentionMetadata,
    scale: float,
    attention_mask: AttentionMask,
    hopper: bool,
) -> Tensor:
    rows, size, kv_heads, spans = (
        len(qkv),
        cache.head_size,
        cache.kv_heads,
        len(metadata.table_starts),
    )
    heads, block = qkv.shape[1] // size - 2 * kv_heads, power_of_two(size)
    queries, out = (cache.keys.new_empty(rows, heads * size) for _ in range(2))
    if rows == 0:
        return out
    pool = cache.keys, cache.values
    where = metadata.span_starts, metadata.positions, metadata.table_starts, metadata.blocks, spans
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "SIZE": size, "BLOCK": block}
    grid = rows, heads + kv_heads
    launch(
        _rotate_and_store,
        grid,
        qkv,
        rotation,
        queries,
        *pool,
        *where,
        **shape,
        ROTATED=rotation.shape[1],
        num_warps=1,
    )
    if heads == 0:
        return out

    # Wider heads share their output among programs, or the sums would not fit in registers.
    # Hopper has more to spare, as it multiplies straight from shared memory.
    columns = min(block, 128 if hopper and block <= 128 and attention_mask == CAUSAL else 64)
    programs = rows * (heads // kv_heads) // _TILE + spans, kv_heads * block // columns
    splits, lanes = 1, None
    if rows <= _MOST_SPLIT_ROWS and not attention_mask.whole_span:
        splits = min(max(_ENOUGH_PROGRAMS // math.prod(programs), 1), LANES)
        lanes = qkv.new_empty(rows, heads, LANES, size + 4, dtype=torch.float32)
    tile = _TILE, 64 if block <= 64 else 32, columns, LANES, RUN, *astuple(attention_mask)
    arguments = queries, *pool, *where, out, lanes, scale * math.log2(math.e), *shape.values()
    launch(_attend, (*programs, splits), *arguments, *tile, num_warps=4, num_stages=3)
    if lanes is not None:
        merging = lanes, metadata.positions, out, heads, size, block, LANES, RUN
        launch(_merge_lanes, (rows, heads), *merging, num_warps=1)
    return out
