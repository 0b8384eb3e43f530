"""The gated delta rule: one token-by-token fp32 scan, the same for prefill, decode and verify.

All that does not depend on the state is *prepared* first, for every row at once: the convolution,
the norms and the gates. A program of the scan then holds some columns of one head's state in
registers for a whole span.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.device_functions import span_of, sum_of_squares
from paceline.kernels.gpu.launching import ceil_div, launch, power_of_two
from paceline.kernels.interface.backend import AttentionMetadata, DeltaRule

_COLUMNS = 16


@triton.jit
def _row_at(
    source: tl.tuple, position: tl.tensor, WIDTH: tl.constexpr, RING: tl.constexpr
) -> tl.tensor:
    """`source` is a span's rows, a ring of those before them, and the span's first position."""
    rows, ring, start = source
    at = rows + (position - start).to(tl.int64) * WIDTH
    if position < start:
        at = ring + (tl.maximum(position, 0) % RING).to(tl.int64) * WIDTH
    return at


@triton.jit
def _convolved(
    source: tl.tuple,
    position: tl.tensor,
    conv: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    KERNEL: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(channels.shape, tl.float32)
    for index in tl.static_range(KERNEL):
        at = position + (index + 1 - KERNEL)
        inputs = tl.load(_row_at(source, at, WIDTH, RING) + channels, inside, 0.0)
        weights = tl.load(conv + index * CHANNELS + channels, inside, 0.0)
        total += tl.where(at < 0, 0.0, inputs) * weights
    return total / (1 + tl.exp(-total))


@triton.jit(do_not_specialize=["rows", "spans"])
def _prepare(
    x: tl.tensor,
    rings: tl.tensor,
    prepared: tl.tensor,
    replayed: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    orders: tl.tensor,
    conv: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    rows: tl.tensor,
    spans: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RING: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KERNEL: tl.constexpr,
) -> None:
    """Prepares one key head of a row; programs past `rows` take each span's rows to replay."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEYS + HEADS * VALUES
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    index, key_head = tl.program_id(0), tl.program_id(1)
    span = tl.where(index < rows, span_of(starts, spans, index), index - rows)
    if span == spans:
        return
    first_row = tl.load(starts + span)
    if first_row == tl.load(starts + span + 1):
        return
    start, entry = tl.load(positions + first_row), tl.load(orders + 3 * span).to(tl.int64)
    count = tl.where(index < rows, 1, tl.load(orders + 3 * span + 1))
    first = start + tl.where(index < rows, index - first_row, -count)
    source = x + first_row.to(tl.int64) * WIDTH, rings + entry * RING * WIDTH, start
    target = (
        prepared + first_row.to(tl.int64) * WIDTH,
        replayed + span.to(tl.int64) * RING * WIDTH,
        start,
    )
    k, v = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    for done in range(count):
        at = first + done
        raw, out = _row_at(source, at, WIDTH, RING), _row_at(target, at, WIDTH, RING)
        for is_key in tl.static_range(2):
            own = (is_key * KEY_HEADS + key_head) * KEYS + k
            vector = _convolved(source, at, conv, own, k < KEYS, CHANNELS, WIDTH, RING, KERNEL)
            squares = (sum_of_squares(vector) + 1e-6) * (1 if is_key else KEYS)
            tl.store(out + own, vector * (1 / tl.sqrt(squares)), k < KEYS)
        for member in range(HEADS // KEY_HEADS):
            head = key_head * (HEADS // KEY_HEADS) + member
            columns = 2 * KEY_HEADS * KEYS + head * VALUES + v
            value = _convolved(source, at, conv, columns, v < VALUES, CHANNELS, WIDTH, RING, KERNEL)
            tl.store(out + columns, value, v < VALUES)
            write, step = CHANNELS + head, CHANNELS + HEADS + head
            tl.store(out + write, 1 / (1 + tl.exp(-tl.load(raw + write))))
            size = tl.load(raw + step) + tl.load(step_biases + head)
            size = tl.where(size <= 20, tl.log(1 + tl.exp(size)), size)
            tl.store(out + step, tl.exp(-tl.exp(tl.load(log_rates + head)) * size))


@triton.jit
def _inputs(row: tl.tensor, offsets: tl.tuple, inside: tl.tensor) -> tl.tuple:
    query, key, value, write, decay = offsets
    return (
        tl.load(row + query, inside, 0.0),
        tl.load(row + key, inside, 0.0),
        tl.load(row + value),
        tl.load(row + write),
        tl.load(row + decay),
    )


@triton.jit
def _scan(
    x: tl.tensor,
    rings: tl.tensor,
    prepared: tl.tensor,
    replayed: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    orders: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RING: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    COPIED: tl.constexpr,
) -> None:
    """Each program also copies a share of its span's last raw rows to the ring."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEYS + HEADS * VALUES
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    span, head = tl.program_id(0), tl.program_id(1)
    first_row = tl.load(starts + span).to(tl.int64)
    rows = tl.load(starts + span + 1) - tl.load(starts + span)
    if rows == 0:
        return
    start, entry = tl.load(positions + first_row), tl.load(orders + 3 * span).to(tl.int64)
    first, kept = start - tl.load(orders + 3 * span + 1), tl.load(orders + 3 * span + 2)
    share = (head * tl.num_programs(2) + tl.program_id(2)) * COPIED + tl.arange(0, COPIED)
    for row in range(tl.maximum(rows - RING, 0), rows):
        raw = tl.load(x + (first_row + row) * WIDTH + share, share < WIDTH)
        tl.store(rings + (entry * RING + (start + row) % RING) * WIDTH + share, raw, share < WIDTH)

    k, columns = tl.arange(0, KEY_BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    saved = states + ((entry * HEADS + head) * KEYS + k[:, None]) * VALUES + columns
    state = tl.where(first == 0, 0.0, tl.load(saved, k[:, None] < KEYS, 0.0))
    source = prepared + first_row * WIDTH, replayed + span.to(tl.int64) * RING * WIDTH, start
    query_at, gate_at = head // (HEADS // KEY_HEADS) * KEYS + k, CHANNELS + head
    value_at = 2 * KEY_HEADS * KEYS + head * VALUES + columns
    offsets = query_at, query_at + KEY_HEADS * KEYS, value_at, gate_at, gate_at + HEADS
    coming = _inputs(_row_at(source, first, WIDTH, RING), offsets, k < KEYS)
    for done in range(start + rows - first):
        at = first + done
        query, key, value, write, decay = coming
        # The next row's loads are under way while this one's sums wait for each other.
        following = _row_at(source, tl.minimum(at + 1, start + rows - 1), WIDTH, RING)
        coming = _inputs(following, offsets, k < KEYS)
        state *= decay
        state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * write)
        if at >= start:
            result = tl.sum(state * query[:, None], 0)
            tl.store(out + ((first_row + at - start) * HEADS + head) * VALUES + columns, result)
            if at + 1 == start + kept:
                tl.store(saved, state, k[:, None] < KEYS)


def recur(x: Tensor, rule: DeltaRule, metadata: AttentionMetadata) -> Tensor:
    (_, heads, keys, values), (_, ring, width) = rule.states.shape, rule.inputs.shape
    rows, spans = len(x), len(metadata.table_starts)
    out, column_tiles = x.new_empty(rows, heads * values), values // _COLUMNS
    if rows == 0:
        return out
    where = metadata.span_starts, metadata.positions, metadata.recurrence
    shared = x, rule.inputs, torch.empty_like(x), x.new_empty(spans, ring, width), *where
    shape = rule.key_heads, heads, keys, values, ring, power_of_two(keys)
    own = rule.filter, rule.log_rate, rule.step_bias, rows, spans
    sizes = *shape, power_of_two(values), len(rule.filter)
    launch(_prepare, (rows + spans, rule.key_heads), *shared, *own, *sizes, num_warps=1)
    copied = power_of_two(ceil_div(width, heads * column_tiles))
    grid = spans, heads, column_tiles
    launch(_scan, grid, *shared, rule.states, out, *shape, _COLUMNS, copied, maxnreg=255)
    return out
