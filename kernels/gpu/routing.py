"""Which experts each row goes to, and what each counts for. A program has one row."""

import triton
import triton.language as tl

from paceline.kernels.gpu.keys import id_of, rank_keys
from paceline.kernels.gpu.matmul import sum_of_parts


@triton.jit
def _in_strong_groups(
    scores: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """A group's standing is the sum of its two best scores."""
    groups, standings = ids // (SIZE // GROUPS), tl.zeros_like(scores)
    for group in range(GROUPS):
        best = ids == id_of(tl.max(tl.where(groups == group, rank_keys(scores, ids), -1)))
        second = tl.max(tl.where((groups == group) & ~best, scores, -float("inf")))
        standing = tl.max(tl.where(best, scores, -float("inf"))) + second
        standings = tl.where(groups == group, standing, standings)
    keys = tl.where(ids < SIZE, rank_keys(standings, groups), -1)
    for _ in range(KEPT):
        keys = tl.where(keys == tl.max(keys), -1, keys)
    return keys < 0


@triton.jit(do_not_specialize=["parts"])
def route(
    products: tl.tensor,
    parts: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    padding: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0), tl.arange(0, BLOCK)
    logits = sum_of_parts(products, parts, SIZE, BLOCK, OUTPUTS)
    if OUTPUTS > SIZE:
        logits += sum_of_parts(products + SIZE, parts, SIZE, BLOCK, OUTPUTS)
    logits = tl.where(ids < SIZE, logits, -float("inf"))
    if choice_bias is None:
        scores, mass = logits, tl.exp(logits - tl.max(logits))
    else:
        mass = 1 / (1 + tl.exp(-logits))
        scores = mass + tl.load(choice_bias + ids, ids < SIZE, 0.0)
    eligible = ids < SIZE
    if KEPT_GROUPS < GROUPS:
        eligible &= _in_strong_groups(scores, ids, SIZE, GROUPS, KEPT_GROUPS)
    keys = tl.where(eligible, rank_keys(scores, ids), -1)
    places = tl.full((BLOCK,), TOP_K, tl.int32)
    for place in range(TOP_K):
        best = ids == id_of(tl.max(keys))
        places, keys = tl.where(best, place, places), tl.where(best, -1, keys)
    chosen = places < TOP_K
    if RENORMALISE:
        mass /= tl.sum(tl.where(chosen, mass, 0.0)) + 1e-20
    elif choice_bias is None:
        mass /= tl.sum(mass)
    if scales is not None:
        mass *= tl.load(scales + ids, ids < SIZE, 0.0)
    if padding is not None:
        ids = tl.where(tl.load(padding + row) != 0, -1, ids)
    tl.store(experts + row * TOP_K + places, ids, chosen)
    tl.store(weights + row * TOP_K + places, mass, chosen)
