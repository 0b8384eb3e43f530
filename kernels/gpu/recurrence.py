"""The gated delta rule: one token-by-token fp32 scan, the same for prefill, decode and verify.

A program holds some columns of one head's state in registers for a whole span.
"""

import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import launch, power_of_two
from paceline.kernels.interface.backend import AttentionMetadata, DeltaRule

_COLUMNS = 16
_COPY = 1024


@triton.jit
def _input_at(
    span_x: tl.tensor,
    ring: tl.tensor,
    start: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    at = span_x + (position - start).to(tl.int64) * WIDTH
    if position < start:
        at = ring + (tl.maximum(position, 0) % RING).to(tl.int64) * WIDTH
    return at


@triton.jit
def _convolved(
    span_x: tl.tensor,
    ring: tl.tensor,
    start: tl.tensor,
    position: tl.tensor,
    taps: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        at = position + (tap + 1 - TAPS)
        inputs = tl.load(_input_at(span_x, ring, start, at, WIDTH, RING) + channels, inside, 0.0)
        weights = tl.load(taps + tap * CHANNELS + channels, inside, 0.0)
        total += tl.where(at < 0, 0.0, inputs) * weights
    return total / (1 + tl.exp(-total))


@triton.jit
def _scan(
    x: tl.tensor,
    taps: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    states: tl.tensor,
    rings: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    orders: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RING: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEYS + HEADS * VALUES
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    span, head = tl.program_id(0), tl.program_id(1)
    first_row = tl.load(starts + span)
    rows = tl.load(starts + span + 1) - first_row
    if rows == 0:
        return
    start, entry = tl.load(positions + first_row), tl.load(orders + 3 * span).to(tl.int64)
    first, kept = start - tl.load(orders + 3 * span + 1), tl.load(orders + 3 * span + 2)
    k, columns = tl.arange(0, BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    saved = states + ((entry * HEADS + head) * KEYS + k[:, None]) * VALUES + columns
    state = tl.where(first == 0, 0.0, tl.load(saved, k[:, None] < KEYS, 0.0))
    source = x + first_row.to(tl.int64) * WIDTH, rings + entry * RING * WIDTH, start
    query_at = head // (HEADS // KEY_HEADS) * KEYS + k
    key_at, value_at = query_at + KEY_HEADS * KEYS, columns + head * VALUES + 2 * KEY_HEADS * KEYS
    rate, step_bias = tl.exp(tl.load(log_rates + head)), tl.load(step_biases + head)
    for done in range(start + rows - first):
        at = first + done
        query = _convolved(*source, at, taps, query_at, k < KEYS, CHANNELS, WIDTH, RING, TAPS)
        key = _convolved(*source, at, taps, key_at, k < KEYS, CHANNELS, WIDTH, RING, TAPS)
        value = _convolved(*source, at, taps, value_at, columns >= 0, CHANNELS, WIDTH, RING, TAPS)
        query *= 1 / tl.sqrt((tl.sum(query * query) + 1e-6) * KEYS)
        key *= 1 / tl.sqrt(tl.sum(key * key) + 1e-6)
        gates = _input_at(*source, at, WIDTH, RING) + CHANNELS + head
        step = tl.load(gates + HEADS) + step_bias
        state *= tl.exp(-rate * tl.where(step <= 20, tl.log(1 + tl.exp(step)), step))
        change = (value - tl.sum(state * key[:, None], 0)) / (1 + tl.exp(-tl.load(gates)))
        state += key[:, None] * change
        if at >= start:
            row = (first_row + at - start).to(tl.int64)
            tl.store(
                out + (row * HEADS + head) * VALUES + columns, tl.sum(state * query[:, None], 0)
            )
            if at + 1 == start + kept:
                tl.store(saved, state, k[:, None] < KEYS)


@triton.jit
def _remember(
    x: tl.tensor,
    rings: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    orders: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    span, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    end, entry = tl.load(starts + span + 1), tl.load(orders + 3 * span).to(tl.int64)
    for back in range(tl.minimum(end - tl.load(starts + span), RING)):
        row = (end - 1 - back).to(tl.int64)
        place = entry * RING + tl.load(positions + row) % RING
        tl.store(rings + place * WIDTH + at, tl.load(x + row * WIDTH + at, at < WIDTH), at < WIDTH)


def recur(x: Tensor, rule: DeltaRule, metadata: AttentionMetadata) -> Tensor:
    (_, heads, keys, values), (_, ring, width) = rule.states.shape, rule.inputs.shape
    out, spans = x.new_empty(len(x), heads * values), len(metadata.table_starts)
    weights = rule.filter, rule.log_rate, rule.step_bias
    where = metadata.span_starts, metadata.positions, metadata.recurrence
    shape = (
        rule.key_heads,
        heads,
        keys,
        values,
        ring,
        len(rule.filter),
        power_of_two(keys),
        _COLUMNS,
    )
    grid = spans, heads, values // _COLUMNS
    launch(_scan, grid, x, *weights, rule.states, rule.inputs, *where, out, *shape, maxnreg=255)
    launch(_remember, (spans, -(-width // _COPY)), x, rule.inputs, *where, width, ring, _COPY)
    return out
