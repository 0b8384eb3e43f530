"""Ragged paged attention with grouped queries.

Keys are dealt to *lanes* by absolute position, in runs. Each lane has its own running softmax, and
the lanes are merged in order. A short span with a long context gives its lanes to separate
programs, whatever else is in the batch; any other takes them in turn. One kernel does both, so the
arithmetic is the same. A window is short, so it has one lane, which starts at its first tile.
"""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.attention_inputs import (
    plan_columns,
    rotate_and_store,
    rotate_and_store_latents,
)
from paceline.kernels.gpu.device_functions import span_of
from paceline.kernels.gpu.launching import Card, launch, power_of_two
from paceline.kernels.interface.backend import AttentionMetadata, KvCache, Norm
from paceline.kernels.interface.constants import BLOCK_ROWS, LANES, most_split_rows
from paceline.kernels.interface.formats import CAUSAL, AttentionMask

_BLOCK_ROWS = tl.constexpr(BLOCK_ROWS)
_TILE = 64  # pairs of a row and a query head
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)  # finite, so that a lane with no keys changes nothing
RUN = 256  # consecutive keys that go to one lane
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


@triton.jit
def _means(
    peak: tl.tensor, mass: tl.tensor, sums: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """A sink joins after every lane."""
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return sums / mass[:, None]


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
    sinks: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PITCH: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FIRST: tl.constexpr,
    WINDOW: tl.constexpr,
    WHOLE_SPAN: tl.constexpr,
) -> None:
    """Writes `out`; or for a split span, each lane's sums, peak and mass to `lanes`.

    A key is read as BLOCK values, and then TAIL more.
    """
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
        query_at = queries + start.to(tl.int64) * HEADS * SIZE + heads[:, None] * SIZE
        query = tl.load(query_at + at, at[None, :] < SIZE, 0.0)
        if TAIL:
            query_tail = tl.load(query_at + BLOCK + tl.arange(0, TAIL))
        seen = tl.load(positions + start) + pairs // GROUP + 1
        earliest = seen - WINDOW
        if WHOLE_SPAN:
            seen = tl.zeros_like(seen) + tl.load(positions + start) + pair_count // GROUP
        end, table = tl.max(seen), blocks + tl.load(table_starts + span)
        begin = tl.maximum(tl.min(earliest), FIRST) if WINDOW else FIRST
        skipped = begin // TILE_KEYS * TILE_KEYS if WINDOW else 0

        peak, mass = tl.full((TILE,), _LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
        sums = tl.zeros((TILE, COLUMNS), tl.float32)
        for lane in range(first_lane, tl.minimum(tl.cdiv(end, RUN), LANES), shares):
            lane_peak, lane_mass = tl.full((TILE,), _LOWEST, tl.float32), tl.zeros_like(mass)
            lane_sums = tl.zeros_like(sums)
            rest = tl.minimum(tl.maximum(end % (LANES * RUN) - lane * RUN, 0), RUN)
            for done in range(skipped, end // (LANES * RUN) * RUN + rest, TILE_KEYS):
                key_at = (done // RUN * LANES + lane) * RUN + done % RUN + tl.arange(0, TILE_KEYS)
                valid = key_at < end
                if FIRST + WINDOW:
                    valid &= key_at >= begin
                block = tl.load(table + key_at // _BLOCK_ROWS, valid, 0).to(tl.int64)
                place = (block * KV_HEADS + kv_head) * _BLOCK_ROWS + key_at % _BLOCK_ROWS
                known = valid[None, :] & (at < SIZE)[:, None]
                scores = tl.dot(query, tl.load(keys + place * SIZE + at[:, None], known, 0.0))
                if TAIL:
                    tail_at = keys + place * SIZE + BLOCK + tl.arange(0, TAIL)[:, None]
                    scores = tl.dot(query_tail, tl.load(tail_at, valid[None, :], 0.0), scores)
                scores = tl.where(key_at < seen[:, None], scores * scale, -float("inf"))
                if FIRST:
                    scores = tl.where(key_at[None, :] >= FIRST, scores, -float("inf"))
                if WINDOW:
                    scores = tl.where(key_at >= earliest[:, None], scores, -float("inf"))
                higher = tl.maximum(lane_peak, tl.max(scores, 1))
                kept, weights = tl.exp2(lane_peak - higher), tl.exp2(scores - higher[:, None])
                lane_peak, lane_mass = higher, lane_mass * kept + tl.sum(weights, 1)
                present = valid[:, None] & (columns < VALUE_SIZE)[None, :]
                value = tl.load(values + place[:, None] * VALUE_PITCH + columns, present, 0.0)
                lane_sums = tl.dot(weights.to(value.dtype), value, lane_sums * kept[:, None])
            peak, mass, sums = _merge(peak, mass, sums, lane_peak, lane_mass, lane_sums)

        real = first_pair + tl.arange(0, TILE) < pair_count
        written = real[:, None] & (columns < VALUE_SIZE)[None, :]
        if shares == 1:
            out_at = out + start.to(tl.int64) * HEADS * VALUE_SIZE + heads[:, None] * VALUE_SIZE
            tl.store(out_at + columns, _means(peak, mass, sums, sinks, heads % HEADS), written)
        else:
            first_head = tl.load(first_splits + span) * HEADS
            record = lanes + ((first_head + heads) * LANES + first_lane) * (VALUE_SIZE + 4)
            tl.store(record[:, None] + columns, sums, written)
            tl.store(record + VALUE_SIZE, peak, real)
            tl.store(record + VALUE_SIZE + 1, mass, real)


@triton.jit(do_not_specialize=["spans"])
def _merge_lanes(
    lanes: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Merges the lanes of one head of one split row."""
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
    tl.store(out_at, _means(peak, mass, sums, sinks, head), at < SIZE)


class _Where(NamedTuple):
    """The arguments that place a batch's rows, in the order in which the kernels take them."""

    starts: Tensor
    positions: Tensor
    table_starts: Tensor
    blocks: Tensor
    spans: int
    plan: Tensor  # the launch before attention writes it


@dataclass(frozen=True)
class Attention:
    """One layer's launches for one batch."""

    cache: KvCache
    metadata: AttentionMetadata
    scale: float
    mask: AttentionMask
    card: Card

    def over_heads(
        self, qkv: Tensor, rotation: Tensor, norm: Norm | None, sinks: Tensor | None
    ) -> Tensor:
        cache, rows = self.cache, len(qkv)
        size, kv_heads, value_size = cache.head_size, cache.kv_heads, cache.value_size
        heads = (qkv.shape[1] - kv_heads * value_size) // size - kv_heads
        queries, where = cache.keys.new_empty(rows, heads, size), self._where()
        norming = (norm.weight, norm.epsilon) if norm else (None, 0.0)
        tensors = qkv, rotation, *norming, queries, cache.keys, cache.values, *where
        shape = heads, kv_heads, size, _TILE, self._lanes, RUN, power_of_two(max(size, value_size))
        arguments = *tensors, *self._splitting(queries), *shape, rotation.shape[1], value_size
        launch(rotate_and_store, (rows, heads + kv_heads), *arguments, num_warps=1)
        return self._attend(queries, cache.values, value_size, where, sinks)

    def over_latents(
        self, absorbed: Tensor, turning: Tensor, latents: Tensor, rotation: Tensor
    ) -> Tensor:
        pool, size, rotated = self.cache.keys, self.cache.head_size, rotation.shape[1]
        rows, heads = len(latents), turning.shape[1] // rotated
        queries, where = pool.new_empty(rows, heads, size), self._where()
        tensors = absorbed, turning, latents, rotation, queries, pool, *where
        shape = heads, size, _TILE, LANES, RUN, power_of_two(max(size - rotated, rotated)), rotated
        arguments = *tensors, *self._splitting(queries), *shape
        launch(rotate_and_store_latents, (rows, heads + 1), *arguments, num_warps=1)
        return self._attend(queries, pool, size - rotated, where, None)

    @property
    def _lanes(self) -> int:
        return 1 if self.mask.window else LANES

    def _where(self) -> _Where:
        at, spans = self.metadata, len(self.metadata.table_starts)
        plan = at.span_starts.new_empty(3 * (spans + 1))
        return _Where(at.span_starts, at.positions, at.table_starts, at.blocks, spans, plan)

    def _splitting(self, queries: Tensor) -> tuple[int, int]:
        """Returns the widest span to split, and the rows that there is room for."""
        if self.mask.whole_span or self.mask.window:
            return 0, 0
        rows, heads, size = queries.shape
        room = min(rows, most_split_rows(heads, self.cache.value_size or size))
        return _WIDEST_SPLIT if rows == room else _WIDEST_VERIFY, room

    def _attend(
        self,
        queries: Tensor,
        values: Tensor,
        value_size: int,
        where: _Where,
        sinks: Tensor | None,
    ) -> Tensor:
        (rows, heads, size), kv_heads = queries.shape, self.cache.kv_heads
        out = queries.new_empty(rows, heads * value_size)
        if not (rows and heads):
            return out
        (widest, room), (block, tail) = self._splitting(queries), _in_two_powers(size)
        value_block = power_of_two(value_size)
        columns, keys, options = self._tile(size, value_block)
        tiles = rows * (heads // kv_heads) // _TILE + where.spans
        across = kv_heads * value_block // columns
        grid = max(tiles, min(tiles * self._lanes, _ENOUGH_PROGRAMS // across)), across
        lanes = out.new_empty(room or 1, heads, self._lanes, value_size + 4, dtype=torch.float32)
        tensors = queries, self.cache.keys, values, *where, out, lanes, sinks
        shape = heads, kv_heads, size, _TILE, self._lanes, RUN, block, tail
        tile = value_size, values.shape[-1], keys, columns, *astuple(self.mask)
        launch(_attend, grid, *tensors, self.scale * math.log2(math.e), *shape, *tile, **options)
        if widest:
            merging = lanes, where.starts, where.positions, where.spans, where.plan, out, sinks
            constants = heads, value_size, value_block, LANES, RUN
            launch(_merge_lanes, (room, heads), *merging, *constants, num_warps=1)
        return out

    def _tile(self, size: int, value_block: int) -> tuple[int, int, dict[str, int]]:
        """Returns a program's columns of output, its keys at a time, and its options.

        Wider heads share their output among programs, or the sums would not fit in registers.
        Hopper has more to spare, as it multiplies straight from shared memory.
        """
        if size > 256:  # with more keys, a tile would outgrow the smaller cards' shared memory
            return min(value_block, 128), 16, {"num_warps": 8, "num_stages": 2}
        is_roomy = self.card.capability == 90 and size <= 128 and self.mask == CAUSAL
        columns = min(value_block, 128 if is_roomy else 64)
        return columns, 64 if size <= 64 else 32, {"num_warps": 4, "num_stages": 3}


def _in_two_powers(size: int) -> tuple[int, int]:
    """Returns powers of two that add up to a key's size; or else one that holds it, and 0."""
    tail = size & -size
    return (size - tail, tail) if size.bit_count() == 2 else (power_of_two(size), 0)
