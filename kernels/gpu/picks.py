"""Argmax, masks, keyed sampling and logprobs: one program for each row, and no sort.

A token's *key* is an integer that orders tokens by logit, ties to the lowest id. Top-k and top-p
both keep the keys from some bound up.
"""

import triton
import triton.language as tl

from paceline.kernels.interface import sizes

_MASS_SCALE = tl.constexpr(sizes.MASS_SCALE)
_LAST_ID = tl.constexpr(2**30 - 1)


@triton.jit
def rank_keys(logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) + (1 << 31)
    return (ordered << 30) + (ids ^ _LAST_ID)


@triton.jit
def id_of(key: tl.tensor) -> tl.tensor:
    return ((key & _LAST_ID) ^ _LAST_ID).to(tl.int32)


@triton.jit
def _read(
    row: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Logits and keys. Those past the end come after every real token."""
    ids = start + tl.arange(0, BLOCK)
    logits = tl.load(row + ids, ids < SIZE, -float("inf"))
    return logits, rank_keys(logits, ids)


@triton.jit
def _best_key(row: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """-1 if a logit is NaN, or the largest is not finite."""
    best = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, SIZE, BLOCK):
        logits, keys = _read(row, start, SIZE, BLOCK)
        best = tl.maximum(best, tl.where(logits == logits, keys, 1 << 62))
    key = tl.max(best)
    peak = tl.load(row + id_of(key), key < 1 << 62, float("inf"))
    return tl.where(tl.abs(peak) < float("inf"), key, -1)


@triton.jit
def argmax(logits: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    key = _best_key(logits + tl.program_id(0).to(tl.int64) * SIZE, SIZE, BLOCK)
    tl.store(out + tl.program_id(0), tl.where(key < 0, -1, id_of(key)))


@triton.jit
def copy_masked(
    logits: tl.tensor,
    rows: tl.tensor,
    mask_of: tl.tensor,
    masks: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + tl.load(rows + index).to(tl.int64) * SIZE + ids, ids < SIZE)
    mask = tl.load(mask_of + index)
    words = tl.load(
        masks + mask * ((SIZE + 31) // 32) + ids // 32, ids < tl.where(mask < 0, 0, SIZE), -1
    )
    legal = (words >> (ids % 32)) & 1 != 0
    tl.store(out + index * SIZE + ids, tl.where(legal, values, -float("inf")), ids < SIZE)


@triton.jit
def edit(
    out: tl.tensor,
    starts: tl.tensor,
    ids: tl.tensor,
    terms: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    end = tl.load(starts + index + 1)
    for start in range(tl.load(starts + index), end, BLOCK):
        edits = start + tl.arange(0, BLOCK)
        at = out + index * SIZE + tl.load(ids + edits, edits < end, 0)
        logit = tl.load(at, edits < end, 0.0) + tl.load(terms + 3 * edits, edits < end, 0.0)
        repetition = tl.load(terms + 3 * edits + 1, edits < end, 1.0)
        logit = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        tl.store(at, logit - tl.load(terms + 3 * edits + 2, edits < end, 0.0), edits < end)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = tl.mul(x ^ (x >> 16), 0x85EBCA6B, sanitize_overflow=False)
    x = tl.mul(x ^ (x >> 13), 0xC2B2AE35, sanitize_overflow=False)
    return x ^ (x >> 16)


@triton.jit
def _waiting_times(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """exp(-Gumbel noise), from the bits of kernels/interface/noise.py."""
    spread = tl.mul(ids.to(tl.uint32), 0x9E3779B9, sanitize_overflow=False)
    counter = tl.add(spread, key.to(tl.uint32), sanitize_overflow=False)
    draws = (_mix(_mix(counter) ^ (key >> 32).to(tl.uint32)) >> 1).to(tl.int32)
    u = (draws.to(tl.float32) + 0.5) * 2.0**-31
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 32, series, -tl.log(((0x7FFFFFFF - draws) + 0.5) * 2.0**-31))


@triton.jit
def _weights(logits: tl.tensor, kept: tl.tensor, shape: tl.tuple) -> tl.tensor:
    peak, coolness, min_p = shape
    weights = tl.exp((logits - peak) * coolness)
    return tl.where(kept & (weights >= min_p), weights, 0.0)


@triton.jit
def _mass_from(
    row: tl.tensor,
    bound: tl.tensor,
    shape: tl.tuple,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, SIZE, BLOCK):
        logits, keys = _read(row, start, SIZE, BLOCK)
        mass += (_weights(logits, keys >= bound, shape) * _MASS_SCALE).to(tl.int32)
    return tl.sum(mass).to(tl.float64)


@triton.jit
def _race_from(
    row: tl.tensor,
    bound: tl.tensor,
    shape: tl.tuple,
    noise_key: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    best = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, SIZE, BLOCK):
        logits, keys = _read(row, start, SIZE, BLOCK)
        ids = start + tl.arange(0, BLOCK)
        scores = _weights(logits, keys >= bound, shape) / _waiting_times(noise_key, ids)
        best = tl.maximum(best, rank_keys(scores, ids))
    return id_of(tl.max(best))


@triton.jit
def _top_k_bound(
    row: tl.tensor, top_k: tl.tensor, best: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Bisects until exactly `top_k` keys are left."""
    low, high = best * 0, best + 1
    while high - low > 1:
        middle = low + (high - low) // 2
        counts = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, SIZE, BLOCK):
            counts += (_read(row, start, SIZE, BLOCK)[1] >= middle).to(tl.int32)
        count = tl.sum(counts)
        low, high = tl.where(count >= top_k, middle, low), tl.where(count <= top_k, middle, high)
    return low


@triton.jit
def sample(
    logits: tl.tensor,
    shapes: tl.tensor,
    top_ks: tl.tensor,
    noise_keys: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, temperature = logits + index * SIZE, tl.load(shapes + 3 * index)
    best = _best_key(row, SIZE, BLOCK)
    if (best < 0) | (temperature == 0):
        tl.store(out + index, tl.where(best < 0, -1, id_of(best)))
        return
    top_p, top_k = tl.load(shapes + 3 * index + 1), tl.load(top_ks + index)
    shape = tl.load(row + id_of(best)), 1 / temperature, tl.load(shapes + 3 * index + 2)
    bound, noise_key = best * 0, tl.load(noise_keys + index)
    if (top_k > 0) & (top_k < SIZE):
        bound = _top_k_bound(row, top_k, best, SIZE, BLOCK)
    winner = _race_from(row, bound, shape, noise_key, SIZE, BLOCK)
    if top_p < 1:
        # A winner outside the nucleus rules out all behind it, and the rest race again.
        nucleus = top_p.to(tl.float64) * _mass_from(row, bound, shape, SIZE, BLOCK)
        bound = rank_keys(tl.load(row + winner), winner) + 1
        while (bound <= best) & (_mass_from(row, bound, shape, SIZE, BLOCK) >= nucleus):
            winner = _race_from(row, bound, shape, noise_key, SIZE, BLOCK)
            bound = rank_keys(tl.load(row + winner), winner) + 1
    tl.store(out + index, winner)


@triton.jit(do_not_specialize=["top"], do_not_specialize_on_alignment=["top_ids"])
def logprobs(
    logits: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    top_ids: tl.tensor,
    values: tl.tensor,
    top: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + tl.load(rows + index).to(tl.int64) * SIZE
    token, key = tl.load(tokens + tl.load(rows + index)), _best_key(row, SIZE, BLOCK)
    sound = (key >= 0) & (token >= 0)
    peak, mass = tl.load(row + id_of(key), sound, float("nan")), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        mass += tl.exp(_read(row, start, SIZE, BLOCK)[0] - peak)
    log_total, out = tl.log(tl.sum(mass)), values + index * (top + 1)
    tl.store(out, tl.load(row + token, sound, 0.0) - peak - log_total)
    for place in range(top):
        if place > 0:
            behind = tl.zeros((BLOCK,), tl.int64)
            for start in range(0, SIZE, BLOCK):
                keys = _read(row, start, SIZE, BLOCK)[1]
                behind = tl.maximum(behind, tl.where(keys < key, keys, 0))
            key = tl.max(behind)
        token = tl.where(sound, id_of(key), 0)
        tl.store(top_ids + index * top + place, token)
        tl.store(out + 1 + place, tl.load(row + token) - peak - log_total)
