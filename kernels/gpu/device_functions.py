"""Small Triton functions that several kernels call, for spans, norms, ranks and weights.

A token's *key* is an integer that orders tokens by logit, ties to the lowest id. Keys are distinct
and below 2^62, so their maximum is the same in any order, and top-k and top-p both keep the keys
from some bound up.

Weights lie as in `Weights`, with a *line* for each output.
"""

import triton
import triton.language as tl

SEARCH = tl.constexpr(256)  # spans that a program looks through at a time
_LAST_ID = tl.constexpr(2**30 - 1)
_BROKEN = tl.constexpr(1 << 62)
_SQUARE_SCALE = tl.constexpr(2.0**40)  # of the largest square


@triton.jit
def span_of(starts: tl.tensor, spans: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns which range between the `starts` holds `index`, or `spans` if none does."""
    passed = 0
    for first in range(1, spans + 1, SEARCH):
        later = first + tl.arange(0, SEARCH)
        begins = tl.load(starts + later, later <= spans, 0)
        passed += tl.sum(((later <= spans) & (begins <= index)).to(tl.int32))
    return passed


@triton.jit
def sum_of_squares(values: tl.tensor) -> tl.tensor:
    """Adds them as integers, so the bits do not depend on how the values are dealt to threads.

    The compiler deals them by the kernel around this and by their alignment, which a slice changes.
    """
    peak = tl.maximum(tl.max(tl.where(values == values, tl.abs(values), float("inf"))), 1e-15)
    shares = tl.where(peak < float("inf"), values * (1 / peak), 0.0)
    total = tl.sum((shares * shares * _SQUARE_SCALE).to(tl.int64)).to(tl.float32)
    return total * (1 / _SQUARE_SCALE) * peak * peak


@triton.jit
def rank_keys(logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) + (1 << 31)
    return (ordered << 30) + (ids ^ _LAST_ID)


@triton.jit
def id_of(key: tl.tensor) -> tl.tensor:
    return ((key & _LAST_ID) ^ _LAST_ID).to(tl.int32)


@triton.jit
def read_logits(row: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns logits and their keys. Those past the end come after every real token."""
    logits = tl.load(row + ids, ids < SIZE, -float("inf"))
    return logits, rank_keys(logits, ids)


@triton.jit
def nan_first(logits: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.where(logits == logits, keys, _BROKEN)


@triton.jit
def sound_best(row: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Returns the largest `nan_first` key, or -1 if its logit is NaN or infinite."""
    key = tl.max(keys)
    peak = tl.load(row + id_of(key), key < _BROKEN, float("inf"))
    return tl.where(tl.abs(peak) < float("inf"), key, -1)


@triton.jit
def widen(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns the fp32 values of a format's bytes, before their scales."""
    if FORMAT == "fp8":
        # E4M3 is fp16 with a shorter exponent, so moving its bits gives a 256th of its value.
        bits = codes.to(tl.uint8, bitcast=True).to(tl.uint16)
        halves = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:  # noqa: RET505, as Triton would compile what follows a return
        return codes.to(tl.float32)


@triton.jit
def _fp4(codes: tl.tensor) -> tl.tensor:
    # E2M1 is also fp16 with a shorter exponent, and its bits give a 16384th of its value.
    halves = ((codes & 8) << 12) | ((codes & 7) << 9)
    return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def load_nibbles(
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Loads [lines, COUNT] finite weights from input `start`, which is a multiple of COUNT."""
    SHARING: tl.constexpr = min(GROUP, COUNT)
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    pairs, groups = tl.arange(0, COUNT // 2), tl.arange(0, COUNT // SHARING)
    inside = pairs < (COUNT if INPUTS % COUNT == 0 else INPUTS - start) // 2
    at = weights + lines[:, None] * (INPUTS // 2) + tl.multiple_of(start // 2, COUNT // 2) + pairs
    packed = tl.load(at, inside[None, :], 0).to(tl.int32)
    codes = tl.interleave(packed & 15, packed >> 4)
    codes = codes.reshape(lines.shape[0], COUNT // SHARING, SHARING)
    places = lines[:, None] * GROUPS + tl.minimum(start // GROUP + groups, GROUPS - 1)
    by = tl.load(scales + places)
    if FORMAT == "mxfp4":
        values, by = _fp4(codes), (by.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif FORMAT == "nvfp4":
        values, by = _fp4(codes), widen(by, "fp8")
    elif zeros is None:
        values = (codes - 8).to(tl.float32)
    else:
        values = (codes - tl.load(zeros + places).to(tl.int32)[:, :, None]).to(tl.float32)
    values = values * by.to(tl.float32)[:, :, None] * tl.load(factors + lines)[:, None, None]
    return values.reshape(lines.shape[0], COUNT)
