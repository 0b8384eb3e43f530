"""The transport between the CPU ranks of one host.

Its memory has no name, so no way of ending can leave it behind, and /dev/shm has no part in it.
Its exchanges are kernels: they queue and are recorded like any other.
"""

import os
import socket
from datetime import timedelta
from itertools import accumulate
from pathlib import Path

from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from paceline.kernels.cpu import _native
from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.system.errors import StartupError
from paceline.worker.parallel.placement import Placement

# Waking a sleeper takes tens of microseconds, and a rank waits twice in every layer.
_SPIN_SECONDS = 0.002
_OFFERED = "memory-offered"


class SharedMemoryTransport:
    def __init__(self, backend: CpuBackend, placement: Placement, descriptor: int) -> None:
        self._backend, self._rank = backend, placement.rank
        self._ranks = placement.ranks
        self._mesh = _native.Mesh(descriptor, placement.rank, placement.ranks, _SPIN_SECONDS)

    @classmethod
    def join(
        cls, backend: CpuBackend, placement: Placement, store: Store, path: Path
    ) -> "SharedMemoryTransport":
        """Rank 0 makes the memory, and hands it out on a socket at `path`."""
        try:
            descriptor = _fetch(store, path) if placement.rank else _offer(store, path, placement)
            return cls(backend, placement, descriptor)
        except (OSError, RuntimeError) as error:
            raise StartupError(f"the ranks cannot share memory: {error}") from None

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        starts = [0, *accumulate(sent[:-1])]
        return self._backend.exchange(self._mesh, rows, starts, sent, received)

    def share(self, rows: Tensor, counts: list[int]) -> Tensor:
        starts, sent = [0] * self._ranks, [counts[self._rank]] * self._ranks
        return self._backend.exchange(self._mesh, rows, starts, sent, counts)

    def broadcast(self, tensor: Tensor) -> None:
        tensor.copy_(self.share(tensor, [len(tensor)] + [0] * (self._ranks - 1)))


def _offer(store: Store, path: Path, placement: Placement) -> int:
    descriptor = os.memfd_create("paceline-ranks")
    os.ftruncate(descriptor, _native.Mesh.memory_bytes(placement.ranks))
    with socket.create_server(str(path), family=socket.AF_UNIX, backlog=placement.ranks) as server:
        store.set(_OFFERED, "yes")
        for _ in range(placement.ranks - 1):
            with server.accept()[0] as other:
                socket.send_fds(other, [b"."], [descriptor])
    return descriptor


def _fetch(store: Store, path: Path) -> int:
    store.wait([_OFFERED], timedelta(days=1))  # the supervisor watches instead
    with socket.socket(socket.AF_UNIX) as first:
        first.connect(str(path))
        _, descriptors, *_ = socket.recv_fds(first, 1, 1)
    if not descriptors:
        raise ConnectionError("rank 0 has ended")
    return descriptors[0]
