"""Argmax and keyed sampling, with a row's vocabulary dealt to many programs, and no sort.

Each program surveys one *chunk*: its mass, the winner of its race, and a shortlist of its best
keys. One more then decides from the shortlists, or from the whole row if top-k or the nucleus
reaches past them. Keys and masses are integers, so both ways give the same token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.device_functions import (
    id_of,
    nan_first,
    rank_keys,
    read_logits,
    sound_best,
)
from paceline.kernels.gpu.launching import ceil_div, launch, long_row, power_of_two
from paceline.kernels.interface import constants
from paceline.kernels.interface.backend import Sampling

_MASS_SCALE = tl.constexpr(constants.MASS_SCALE)
_SHORTLIST = 64  # keys from each chunk, at most


@triton.jit
def _chunk_ids(BLOCK: tl.constexpr) -> tl.tensor:
    """Ids are dealt 32 at a time, as vocabularies have their likely tokens together."""
    at = tl.arange(0, BLOCK)
    return (at // 32 * tl.num_programs(1) + tl.program_id(1)) * 32 + at % 32


@triton.jit
def _of_chunks(table: tl.tensor, CHUNKS: tl.constexpr, CHUNKS_BLOCK: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, CHUNKS_BLOCK)
    return tl.load(table + tl.program_id(0) * CHUNKS + at, at < CHUNKS, 0)


@triton.jit
def _peaks(logits: tl.tensor, peaks: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * SIZE
    best = tl.max(nan_first(*read_logits(row, _chunk_ids(BLOCK), SIZE)))
    tl.store(peaks + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), best)


@triton.jit
def _argmax(
    logits: tl.tensor,
    peaks: tl.tensor,
    out: tl.tensor,
    CHUNKS: tl.constexpr,
    CHUNKS_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * SIZE
    key = sound_best(row, _of_chunks(peaks, CHUNKS, CHUNKS_BLOCK))
    tl.store(out + tl.program_id(0), tl.where(key < 0, -1, id_of(key)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = tl.mul(x ^ (x >> 16), 0x85EBCA6B, sanitize_overflow=False)
    x = tl.mul(x ^ (x >> 13), 0xC2B2AE35, sanitize_overflow=False)
    return x ^ (x >> 16)


@triton.jit
def _waiting_times(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Returns exp(-Gumbel noise), from the bits of kernels/interface/noise.py."""
    spread = tl.mul(ids.to(tl.uint32), 0x9E3779B9, sanitize_overflow=False)
    counter = tl.add(spread, key.to(tl.uint32), sanitize_overflow=False)
    draws = (_mix(_mix(counter) ^ (key >> 32).to(tl.uint32)) >> 1).to(tl.int32)
    u = (draws.to(tl.float32) + 0.5) * 2.0**-31
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 32, series, -tl.log(((0x7FFFFFFF - draws) + 0.5) * 2.0**-31))


@triton.jit
def _curve(row: tl.tensor, best: tl.tensor, own: tl.tensor) -> tl.tuple:
    """Returns what turns a logit into a weight: the row's peak, 1 / temperature, and min-p."""
    return tl.load(row + id_of(best)), 1 / tl.load(own), tl.load(own + 2)


@triton.jit
def _weights(logits: tl.tensor, curve: tl.tuple) -> tl.tensor:
    peak, coolness, min_p = curve
    weights = tl.exp((logits - peak) * coolness)
    return tl.where(weights >= min_p, weights, 0.0)


@triton.jit
def _scores(weights: tl.tensor, keys: tl.tensor, noise_key: tl.tensor) -> tl.tensor:
    return rank_keys(weights / _waiting_times(noise_key, id_of(keys)), id_of(keys))


@triton.jit
def _shortlist_bound(keys: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """Keeps all the keys that are not 0, or else more than half of MOST and no more than MOST."""
    low, high = tl.min(tl.where(keys > 0, keys, 1 << 62)), tl.max(keys) + 1
    kept = tl.sum((keys > 0).to(tl.int32))
    high, kept = tl.where(kept <= MOST, 1, high), tl.where(kept <= MOST, MOST, 0)
    while kept <= MOST // 2:
        middle = low + (high - low) // 2
        count = tl.sum((keys >= middle).to(tl.int32))
        low, high = tl.where(count > MOST, middle, low), tl.where(count > MOST, high, middle)
        kept = tl.where(count > MOST, kept, count)
    return high


@triton.jit
def _survey(
    logits: tl.tensor,
    parameters: tl.tensor,
    top_ks: tl.tensor,
    noise_keys: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    bounds: tl.tensor,
    shortlists: tl.tensor,
    SHORTLIST: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNKS_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, own, chunk = logits + index * SIZE, parameters + 3 * index, index * CHUNKS
    best = sound_best(row, _of_chunks(peaks, CHUNKS, CHUNKS_BLOCK))
    if (best < 0) | (tl.load(own) == 0):
        return
    chunk += tl.program_id(1)
    values, keys = read_logits(row, _chunk_ids(BLOCK), SIZE)
    weights = _weights(values, _curve(row, best, own))
    tl.store(masses + chunk, tl.sum((weights * _MASS_SCALE).to(tl.int32).to(tl.int64)))
    tl.store(winners + chunk, tl.max(_scores(weights, keys, tl.load(noise_keys + index))))
    if (tl.load(own + 1) < 1) | (tl.load(top_ks + index) > 0):
        keys = tl.where(weights > 0, keys, 0)
        bound = _shortlist_bound(keys, SHORTLIST)
        listed, shortlist = (keys >= bound).to(tl.int32), shortlists + chunk * SHORTLIST
        rest = tl.arange(0, SHORTLIST)
        tl.store(shortlist + tl.cumsum(listed, 0) - 1, keys, listed != 0)
        tl.store(shortlist + rest, 0, rest >= tl.sum(listed))
        tl.store(bounds + chunk, bound)


@triton.jit
def _read(
    row: tl.tensor, shortlist: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns logits and keys, from a `shortlist` of that size, if there is one."""
    at = start + tl.arange(0, BLOCK)
    if shortlist is None:
        logits, keys = read_logits(row, at, SIZE)
    else:
        keys = tl.load(shortlist + at, at < SIZE, 0)
        logits = tl.load(row + id_of(keys), keys > 0, -float("inf"))
    return logits, keys


@triton.jit
def _count_from(
    row: tl.tensor, shortlist: tl.tensor, bound: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, SIZE, BLOCK):
        counts += (_read(row, shortlist, start, SIZE, BLOCK)[1] >= bound).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _mass_from(
    row: tl.tensor,
    shortlist: tl.tensor,
    bound: tl.tensor,
    curve: tl.tuple,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, SIZE, BLOCK):
        logits, keys = _read(row, shortlist, start, SIZE, BLOCK)
        mass += tl.where(keys >= bound, (_weights(logits, curve) * _MASS_SCALE).to(tl.int32), 0)
    return tl.sum(mass).to(tl.float64)


@triton.jit
def _race_from(
    row: tl.tensor,
    shortlist: tl.tensor,
    bound: tl.tensor,
    curve: tl.tuple,
    noise_key: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    best = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, SIZE, BLOCK):
        logits, keys = _read(row, shortlist, start, SIZE, BLOCK)
        weights = tl.where(keys >= bound, _weights(logits, curve), 0.0)
        best = tl.maximum(best, _scores(weights, keys, noise_key))
    return id_of(tl.max(best))


@triton.jit
def _filter(
    row: tl.tensor,
    shortlist: tl.tensor,
    floor: tl.tensor,
    count: tl.tensor,
    unfiltered: tl.tuple,
    rules: tl.tuple,
    curve: tl.tuple,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Finds the winner under top-k and top-p, which keep only the `count` keys from `floor` up."""
    best, winner, mass = unfiltered
    top_k, top_p, noise_key = rules
    bound, high = floor, best + 1
    while (top_k > 0) & (count > top_k):
        middle = bound + (high - bound) // 2
        above = _count_from(row, shortlist, middle, SIZE, BLOCK)
        bound, high = tl.where(above < top_k, bound, middle), tl.where(above < top_k, middle, high)
        count = tl.where(above < top_k, count, above)
    if rank_keys(tl.load(row + winner), winner) < bound:
        winner = _race_from(row, shortlist, bound, curve, noise_key, SIZE, BLOCK)
    if top_p < 1:
        if top_k > 0:
            mass = _mass_from(row, shortlist, bound, curve, SIZE, BLOCK)
        # A winner outside the nucleus rules out all behind it, and the rest race again.
        nucleus, bound = top_p * mass, rank_keys(tl.load(row + winner), winner) + 1
        while (bound <= best) & (_mass_from(row, shortlist, bound, curve, SIZE, BLOCK) >= nucleus):
            winner = _race_from(row, shortlist, bound, curve, noise_key, SIZE, BLOCK)
            bound = rank_keys(tl.load(row + winner), winner) + 1
    return winner


@triton.jit
def _decide(
    logits: tl.tensor,
    parameters: tl.tensor,
    top_ks: tl.tensor,
    noise_keys: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    bounds: tl.tensor,
    shortlists: tl.tensor,
    out: tl.tensor,
    SHORTLIST: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNKS_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    LISTED: tl.constexpr = CHUNKS * SHORTLIST
    index = tl.program_id(0).to(tl.int64)
    row, own = logits + index * SIZE, parameters + 3 * index
    best = sound_best(row, _of_chunks(peaks, CHUNKS, CHUNKS_BLOCK))
    if (best < 0) | (tl.load(own) == 0):
        tl.store(out + index, tl.where(best < 0, -1, id_of(best)))
        return
    winner = id_of(tl.max(_of_chunks(winners, CHUNKS, CHUNKS_BLOCK)))
    top_k, top_p = tl.load(top_ks + index), tl.load(own + 1).to(tl.float64)
    top_k = tl.where(top_k < SIZE, top_k, 0)
    if (top_p < 1) | (top_k > 0):
        mass = tl.sum(_of_chunks(masses, CHUNKS, CHUNKS_BLOCK)).to(tl.float64)
        unfiltered, rules = (best, winner, mass), (top_k, top_p, tl.load(noise_keys + index))
        curve, shortlist = _curve(row, best, own), shortlists + index * LISTED
        # The shortlists hold every key from here up. At 1, that is all that have any weight.
        floor = tl.max(_of_chunks(bounds, CHUNKS, CHUNKS_BLOCK))
        count = _count_from(row, shortlist, floor, LISTED, BLOCK)
        covered = count >= top_k
        if top_k == 0:
            covered = _mass_from(row, shortlist, floor, curve, LISTED, BLOCK) >= top_p * mass
        if covered | (floor == 1):
            winner = _filter(row, shortlist, floor, count, unfiltered, rules, curve, LISTED, BLOCK)
        else:
            floor, count = floor * 0, count * 0 + SIZE
            winner = _filter(row, None, floor, count, unfiltered, rules, curve, SIZE, BLOCK)
    tl.store(out + index, winner)


def _find_peaks(logits: Tensor) -> Tensor:
    """Returns each chunk's best key."""
    row = long_row(logits.shape[1])
    peaks = logits.new_empty(len(logits), ceil_div(row["SIZE"], row["BLOCK"]), dtype=torch.int64)
    launch(_peaks, tuple(peaks.shape), logits, peaks, **row)
    return peaks


def argmax(logits: Tensor) -> Tensor:
    peaks, out = _find_peaks(logits), logits.new_empty(len(logits), dtype=torch.int32)
    shape = peaks.shape[1], power_of_two(peaks.shape[1]), logits.shape[1]
    launch(_argmax, (len(out),), logits, peaks, out, *shape, num_warps=1)
    return out


def sample(logits: Tensor, sampling: Sampling) -> Tensor:
    peaks, out = _find_peaks(logits), logits.new_empty(len(logits), dtype=torch.int32)
    (rows, chunks), row = peaks.shape, long_row(logits.shape[1])
    surveys = (
        *(torch.empty_like(peaks) for _ in range(3)),
        peaks.new_empty(rows, chunks, _SHORTLIST),
    )
    inputs = logits, sampling.parameters, sampling.top_k, sampling.keys, peaks, *surveys
    shape = _SHORTLIST, chunks, power_of_two(chunks)
    launch(_survey, (rows, chunks), *inputs, *shape, **row | {"num_warps": 8}, maxnreg=255)
    launch(_decide, (rows,), *inputs, out, *shape, **row, maxnreg=128)
    return out
