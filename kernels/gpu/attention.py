"""Ragged paged attention with grouped queries.

Keys are dealt to *lanes* by absolute position, in runs. Each lane has its own running softmax, and
the lanes are merged in order. A short span with a long context gives its lanes to separate
programs, whatever else is in the batch; any other takes them in turn. One kernel does both, so the
arithmetic is the same.
"""

import math
from dataclasses import astuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.attention_inputs import plan_columns, rotate_and_store
from paceline.kernels.gpu.card import Card
from paceline.kernels.gpu.launching import launch, power_of_two
from paceline.kernels.gpu.spans import span_of
from paceline.kernels.interface import sizes
from paceline.kernels.interface.backend import AttentionMetadata, KvCache, Norm
from paceline.kernels.interface.masks import CAUSAL, AttentionMask

_BLOCK_ROWS = tl.constexpr(sizes.BLOCK_ROWS)
_TILE = 64  # pairs of a row and a query head
_LOWEST = tl.constexpr(-1e30)  # finite, so that a lane with no keys changes nothing
LANES, RUN = sizes.LANES, 256
_MOST_SPLIT_ROWS = sizes.MOST_SPLIT_ROWS
# The widest span to split: if that leaves room for all, and otherwise, so that verifies have it.
_WIDEST_SPLIT, _WIDEST_VERIFY = 128, 32
_ENOUGH_PROGRAMS = 1024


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
    plan: tl.tensor,
    out: tl.tensor,
    lanes: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FIRST: tl.constexpr,
    WINDOW: tl.constexpr,
    WHOLE_SPAN: tl.constexpr,
) -> None:
    """Writes `out`; or for a split span, each lane's sums, peak and mass to `lanes`."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first_items, first_splits, all_shares = plan_columns(plan, spans)
    kv_head, at = tl.program_id(1) % KV_HEADS, tl.arange(0, BLOCK)
    columns = tl.program_id(1) // KV_HEADS * COLUMNS + tl.arange(0, COLUMNS)
    for item in range(tl.program_id(0), tl.load(first_items + spans), tl.num_programs(0)):
        span = span_of(first_items, spans, item)
        start, shares = tl.load(starts + span), tl.load(all_shares + span)
        pair_count = (tl.load(starts + span + 1) - start) * GROUP
        # From the span's end, so that the tiles with the most keys start first.
        own = tl.load(first_items + span + 1) - 1 - item
        first_pair, first_lane = own // shares * TILE, own % shares
        pairs = tl.minimum(first_pair + tl.arange(0, TILE), pair_count - 1)
        heads = pairs // GROUP * HEADS + kv_head * GROUP + pairs % GROUP  # within the span
        query_at = queries + start.to(tl.int64) * HEADS * SIZE + heads[:, None] * SIZE + at
        query = tl.load(query_at, at[None, :] < SIZE, 0.0)
        seen = tl.load(positions + start) + pairs // GROUP + 1
        earliest = seen - WINDOW
        if WHOLE_SPAN:
            seen = tl.zeros_like(seen) + tl.load(positions + start) + pair_count // GROUP
        end, table = tl.max(seen), blocks + tl.load(table_starts + span)

        peak, mass = tl.full((TILE,), _LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
        sums = tl.zeros((TILE, COLUMNS), tl.float32)
        for lane in range(first_lane, tl.minimum(tl.cdiv(end, RUN), LANES), shares):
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
                known = valid[None, :] & (at < SIZE)[:, None]
                key = tl.load(keys + place + at[:, None], known, 0.0)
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
            peak, mass, sums = _merge(peak, mass, sums, lane_peak, lane_mass, lane_sums)

        real = first_pair + tl.arange(0, TILE) < pair_count
        written = real[:, None] & (columns < SIZE)[None, :]
        if shares == 1:
            own_out = out + start.to(tl.int64) * HEADS * SIZE
            tl.store(own_out + heads[:, None] * SIZE + columns, sums / mass[:, None], written)
        else:
            first_head = tl.load(first_splits + span) * HEADS
            record = lanes + ((first_head + heads) * LANES + first_lane) * (SIZE + 4)
            tl.store(record[:, None] + columns, sums, written)
            tl.store(record + SIZE, peak, real)
            tl.store(record + SIZE + 1, mass, real)


@triton.jit(do_not_specialize=["spans"])
def _merge_lanes(
    lanes: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A program for each head of each split row."""
    _, first_splits, all_shares = plan_columns(plan, spans)
    split = tl.program_id(0)
    span = span_of(first_splits, spans, split)
    if tl.load(all_shares + span, span < spans, 1) == 1:
        return
    row = tl.load(starts + span) + split - tl.load(first_splits + span)
    head, at = tl.program_id(1) + tl.arange(0, 1), tl.arange(0, BLOCK)[None, :]
    peak, mass = tl.full((1,), _LOWEST, tl.float32), tl.zeros((1,), tl.float32)
    sums = tl.zeros((1, BLOCK), tl.float32)
    for lane in range(tl.minimum(tl.load(positions + row) // RUN + 1, LANES)):
        record = lanes + ((split * HEADS + head) * LANES + lane) * (SIZE + 4)
        lane_peak, lane_mass = tl.load(record + SIZE), tl.load(record + SIZE + 1)
        lane_sums = tl.load(record[:, None] + at, at < SIZE, 0.0)
        peak, mass, sums = _merge(peak, mass, sums, lane_peak, lane_mass, lane_sums)
    out_at = out + (row.to(tl.int64) * HEADS + head)[:, None] * SIZE + at
    tl.store(out_at, sums / mass[:, None], at < SIZE)


def attention(
    qkv: Tensor,
    rotation: Tensor,
    cache: KvCache,
    metadata: AttentionMetadata,
    scale: float,
    mask: AttentionMask,
    norm: Norm | None,
    card: Card,
) -> Tensor:
    rows, spans = len(qkv), len(metadata.table_starts)
    size, kv_heads = cache.head_size, cache.kv_heads
    heads, block = qkv.shape[1] // size - 2 * kv_heads, power_of_two(size)
    queries, out = (cache.keys.new_empty(rows, heads * size) for _ in range(2))
    if rows == 0:
        return out
    starts, positions = metadata.span_starts, metadata.positions
    plan, room = starts.new_empty(3 * (spans + 1)), min(rows, _MOST_SPLIT_ROWS)
    widest = 0 if mask.whole_span else _WIDEST_SPLIT if rows == room else _WIDEST_VERIFY
    where = starts, positions, metadata.table_starts, metadata.blocks, spans, plan
    shared = queries, cache.keys, cache.values, *where
    shape = heads, kv_heads, size, block, _TILE, LANES, RUN
    norming = (norm.weight, norm.epsilon) if norm else (None, 0.0)
    inputs = qkv, rotation, *norming, *shared, widest, room, *shape, rotation.shape[1]
    launch(rotate_and_store, (rows, heads + kv_heads), *inputs, num_warps=1)
    if heads == 0:
        return out

    # Wider heads share their output among programs, or the sums would not fit in registers.
    # Hopper has more to spare, as it multiplies straight from shared memory.
    columns = min(block, 128 if card.capability == 90 and block <= 128 and mask == CAUSAL else 64)
    tiles, across = rows * (heads // kv_heads) // _TILE + spans, kv_heads * block // columns
    grid = max(tiles, min(tiles * LANES, _ENOUGH_PROGRAMS // across)), across
    lanes = qkv.new_empty(room, heads, LANES, size + 4, dtype=torch.float32)
    tile = *shape, 64 if block <= 64 else 32, columns, *astuple(mask)
    arguments = *shared, out, lanes, scale * math.log2(math.e), *tile
    launch(_attend, grid, *arguments, num_warps=4, num_stages=3)
    if widest:
        merging = lanes, starts, positions, spans, plan, out, heads, size, block, LANES, RUN
        launch(_merge_lanes, (room, heads), *merging, num_warps=1)
    return out
