"""Copies through pinned memory, which the host need not wait for.

Torch's allocator does not reuse a pinned buffer until the copies that touch it have run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.kernels.interface.transfers import (
    Array,
    Download,
    InOrder,
    as_views,
    packed_bytes,
    write_packed,
)


class PinnedCopy:
    """A download, which has arrived once the stream has passed its event."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [
            torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, True)
            for tensor in tensors
        ]
        self._done = torch.cuda.current_stream().record_event()

    def ready(self) -> bool:
        return bool(self._done.query())

    def get(self) -> list[Array]:
        self._done.synchronize()
        return [copy.numpy() for copy in self._copies]


class CudaTransfers(InOrder):
    device: torch.device

    def upload(self, arrays: Sequence[Array], into: Tensor | None = None) -> list[Tensor]:
        size = packed_bytes(arrays)
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        write_packed(arrays, pinned)
        target = torch.empty_like(pinned, device=self.device) if into is None else into[:size]
        return as_views(arrays, target.copy_(pinned, non_blocking=True))

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return PinnedCopy(tensors)
