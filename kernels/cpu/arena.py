"""Memory for weights and KV, on huge pages where the system offers them."""

import contextlib
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 256 << 20
_CACHE_LINE = 64


def huge_zeros(size: int) -> Tensor:
    """Returns bytes whose pages cost nothing until they are touched."""
    slab = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        slab.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(slab, dtype=torch.uint8)[:size]


class Arena:
    """Hands out consecutive pieces of large slabs of zeros."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def peek(self, size: int) -> Tensor:
        """Returns the next bytes. Those that are not then taken must be left as zeros."""
        if size > len(self._rest):
            self._rest = huge_zeros(max(size, _SLAB_BYTES))
        return self._rest[:size]

    def take(self, size: int) -> Tensor:
        piece = self.peek(size)
        self._rest = self._rest[size + -size % _CACHE_LINE :]
        return piece
