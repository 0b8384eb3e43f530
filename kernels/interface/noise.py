"""Keyed noise: a sample's randomness depends on its seed, position, codebook and token id alone.

Every backend draws these same bits. Changing them would change every seeded reply.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_ALL = 2**64 - 1
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def _scramble(x: int) -> int:
    """Takes one step of SplitMix64."""
    x = (x + _INCREMENT) & _ALL
    for shift, factor in _ROUNDS:
        x = ((x ^ (x >> shift)) * factor) & _ALL
    return x


def _signed(x: int) -> int:
    return (x + 2**63) % 2**64 - 2**63


def noise_key(seed: int, position: int, codebook: int = 0) -> int:
    """Returns a signed 64-bit key for the token at `position` of its sequence."""
    return _scramble(_scramble(seed) ^ (position | codebook << 32)) - 2**63


def seed_key(seed: int) -> int:
    return _signed(_scramble(seed))


def noise_keys(seed_keys: Tensor, positions: Tensor, codebooks: Tensor) -> Tensor:
    """Computes `noise_key` on the device, for int64 tensors that broadcast."""
    x = (seed_keys ^ (positions | codebooks << 32)) + _signed(_INCREMENT)
    for shift, factor in _ROUNDS:
        x = (x ^ ((x >> shift) & (_ALL >> shift))) * _signed(factor)
    return x ^ -(2**63)


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Applies MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)).astype(np.uint32)


def gumbel(key: int, ids: NDArray[np.integer]) -> NDArray[np.float64]:
    """Returns the noise of these tokens. The kernels compute only what they need of it."""
    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32 & 0xFFFFFFFF)
    bits = _mix(_mix(ids.astype(np.uint32) * np.uint32(0x9E3779B9) + low) ^ high)
    # The rare, large values come from uniforms near 0, where floats are finest.
    uniform = ((bits >> 1) + 0.5) * 2.0**-31
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
    return noise
