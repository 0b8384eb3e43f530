"""A token's *key* is an integer that orders tokens by logit, ties to the lowest id.

Keys are distinct and below 2^62, so their maximum is the same in any order, and top-k and top-p
both keep the keys from some bound up.
"""

import triton
import triton.language as tl

_LAST_ID = tl.constexpr(2**30 - 1)
_BROKEN = tl.constexpr(1 << 62)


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
    """Also their keys. Those past the end come after every real token."""
    logits = tl.load(row + ids, ids < SIZE, -float("inf"))
    return logits, rank_keys(logits, ids)


@triton.jit
def nan_first(logits: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.where(logits == logits, keys, _BROKEN)


@triton.jit
def sound_best(row: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The largest of `nan_first` keys; -1 if a logit is NaN, or the largest is not finite."""
    key = tl.max(keys)
    peak = tl.load(row + id_of(key), key < _BROKEN, float("inf"))
    return tl.where(tl.abs(peak) < float("inf"), key, -1)
