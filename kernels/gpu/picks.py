"""Masks, penalties and logprobs."""

import triton
import triton.language as tl

from paceline.kernels.gpu.device_functions import id_of, nan_first, read_logits, sound_best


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
    at, best = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, SIZE, BLOCK):
        best = tl.maximum(best, nan_first(*read_logits(row, start + at, SIZE)))
    token, key = tl.load(tokens + tl.load(rows + index)), sound_best(row, best)
    sound = (key >= 0) & (token >= 0)
    peak, mass = tl.load(row + id_of(key), sound, float("nan")), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        mass += tl.exp(read_logits(row, start + at, SIZE)[0] - peak)
    log_total, out = tl.log(tl.sum(mass)), values + index * (top + 1)
    tl.store(out, tl.load(row + token, sound, 0.0) - peak - log_total)
    for place in range(top):
        if place > 0:
            behind = tl.zeros((BLOCK,), tl.int64)
            for start in range(0, SIZE, BLOCK):
                keys = read_logits(row, start + at, SIZE)[1]
                behind = tl.maximum(behind, tl.where(keys < key, keys, 0))
            key = tl.max(behind)
        token = tl.where(sound, id_of(key), 0)
        tl.store(top_ids + index * top + place, token)
        tl.store(out + 1 + place, tl.load(row + token) - peak - log_total)
