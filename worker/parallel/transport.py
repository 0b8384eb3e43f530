"""Moves tensors between ranks, and knows nothing of what they hold."""

import os
import socket
from datetime import timedelta
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from paceline.common.errors import StartupError
from paceline.kernels.cpu import _native
from paceline.kernels.cpu.backend import CpuBackend
from paceline.worker.parallel.placement import Placement

# Waking a sleeper takes tens of microseconds, and a rank waits twice in every layer.
_SPIN_SECONDS = 0.002
_OFFERED = "memory-offered"


class Transport(Protocol):
    """Every rank makes the same calls in the same order, even with nothing to send."""

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends `sent[r]` rows to each rank r in turn, and returns `received[r]` from each."""

    def share(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Returns every rank's rows, in order of rank."""


class ReducingTransport(Transport, Protocol):
    """A transport that also has collectives for when all ranks have equally many rows."""

    def gather(self, rows: Tensor) -> Tensor:
        """Does as `share`, with no copy of the rows."""

    def sum_share(self, rows: Tensor) -> Tensor:
        """Returns this rank's share of the rows, summed over the ranks."""


class TorchTransport:
    """Uses Gloo or NCCL, by way of the process's one torch.distributed group."""

    @classmethod
    def join(
        cls, library: str, placement: Placement, device: torch.device, store: Store
    ) -> "TorchTransport":
        dist.init_process_group(
            library,
            store=store,
            rank=placement.rank,
            world_size=placement.ranks,
            device_id=device if library == "nccl" else None,
        )
        return cls()

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        # Gloo's all-to-all takes one round trip; its all-reduce and all-gather take several.
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows, received, sent)
        return out

    def share(self, rows: Tensor, counts: list[int]) -> Tensor:
        return self.exchange(torch.cat([rows] * len(counts)), [len(rows)] * len(counts), counts)

    def gather(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(dist.get_world_size() * len(rows), rows.shape[1])
        dist.all_gather_into_tensor(out, rows)
        return out

    def sum_share(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows) // dist.get_world_size(), rows.shape[1])
        dist.reduce_scatter_tensor(out, rows)
        return out


class SharedMemoryTransport:
    """Joins the CPU ranks of one host.

    Its memory has no name, so no way of ending can leave it behind, and /dev/shm has no part in it.
    Its exchanges are kernels: they queue and are recorded like any other.
    """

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
