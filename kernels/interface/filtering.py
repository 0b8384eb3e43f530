"""`Backend.processed_logits` in torch, for a device on which a sort is cheap.

Invariant: a row's result depends on that row alone. Floats are only ever combined element by
element, and the one sum is of integers.
"""

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Filters
from paceline.kernels.interface.constants import MASS_SCALE

_LEAST_EXPONENT = -87.0  # below it the sampler gives a token no weight
_ROUNDER = 1.5 * 2**23


def by_sorting(
    backend: Backend, adjusted: Tensor, filters: Filters, drawn: Tensor | None
) -> Tensor:
    best = backend.argmax(adjusted[None]).long().clamp_min(0)
    if not filters.temperature:
        return torch.full_like(adjusted, -torch.inf).index_fill_(0, best, 0)
    scaled = (adjusted - adjusted[best]) * float(np.float32(1) / np.float32(filters.temperature))
    kept = _support(adjusted, scaled, filters)
    if drawn is not None:  # a GPU's exp may round a token at the very edge the other way
        kept.index_fill_(0, drawn.long().clamp_min(0), True)
    return scaled.masked_fill_(~kept, -torch.inf)


def _support(logits: Tensor, scaled: Tensor, filters: Filters) -> Tensor:
    kept, has_nucleus = scaled >= _LEAST_EXPONENT, filters.top_p < 1
    if filters.min_p:
        kept &= samplers_exp(scaled) >= filters.min_p
    if not (filters.top_k or has_nucleus):
        return kept
    # By logit, as scaling can make ties.
    ids = logits.sort(descending=True, stable=True).indices[: filters.top_k or None]
    leading = kept[ids]
    if has_nucleus:
        mass = (samplers_exp(scaled[ids]) * MASS_SCALE).long() * leading
        through = mass.cumsum(0)
        leading &= (through - mass).double() < through[-1].double() * filters.top_p
    return torch.zeros_like(kept).scatter_(0, ids, leading)


def samplers_exp(x: Tensor) -> Tensor:
    """Follows the CPU sampler's exp step for step, as an ulp can move the edge of the support."""
    x = x.clamp_min(_LEAST_EXPONENT)
    octaves = _fma(x, 1.44269504, _ROUNDER) - _ROUNDER
    rest = _fma(octaves, -1.42860677e-6, _fma(octaves, -0.693145752, x))
    series = torch.full_like(x, 1 / 5040)
    for term in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0):
        series = _fma(series, rest, term)
    return series * ((octaves.int() + 127) << 23).view(torch.float32)


def _fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """Works in doubles, in which the product of two floats is exact."""
    return (a.double() * _widened(b) + _widened(c)).float()


def _widened(value: Tensor | float) -> Tensor | float:
    return value.double() if isinstance(value, Tensor) else float(np.float32(value))
