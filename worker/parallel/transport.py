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
from paceline.worker.parallel.team import Solo, Team

# Waking a sleeper takes tens of microseconds, and a rank waits twice in every layer.
_SPIN_SECONDS = 0.002
_OFFERED = "memory-offered"
# Torch has renamed these two, and warns of the older names, which are all that 2.11 has.
_RENAMED = hasattr(dist, "all_gather_single")
ALL_GATHER = "all_gather_single" if _RENAMED else "all_gather_into_tensor"
REDUCE_SCATTER = "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor"


class Transport(Protocol):
    """Every rank makes the same calls in the same order, even with nothing to send."""

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends `sent[r]` rows to each rank r in turn, and returns `received[r]` from each."""

    def share(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Returns every rank's rows, in order of rank."""

    def team(self, placement: Placement) -> Team:
        """Joins the members of this rank's home. Every rank calls it once, at the same point."""


class ReducingTransport(Transport, Protocol):
    """A transport that also has collectives for when all ranks have equally many rows."""

    def gather(self, rows: Tensor) -> Tensor:
        """Does as `share`, with no copy of the rows."""

    def sum_share(self, rows: Tensor) -> Tensor:
        """Returns this rank's share of the rows, summed over the ranks."""


class Loopback:
    """The transport of a rank that is alone."""

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return rows

    def share(self, rows: Tensor, counts: list[int]) -> Tensor:
        return rows

    def team(self, placement: Placement) -> Team:
        return Solo()


class LateTransport:
    """Stands for a transport and its team, so that a model can be built before the ranks meet."""

    def __init__(self, placement: Placement) -> None:
        self.member, self.size, self._placement = placement.member, placement.home_ranks, placement

    def bind(self, transport: Transport) -> None:
        self._transport = transport
        self._team = transport.team(self._placement) if self.size > 1 else Solo()

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return self._transport.exchange(rows, sent, received)

    def share(self, rows: Tensor, counts: list[int]) -> Tensor:
        return self._transport.share(rows, counts)

    def team(self, placement: Placement) -> Team:
        return self

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        return self._team.gather_columns(part, widths)

    def gather_rows(self, part: Tensor, counts: list[int]) -> Tensor:
        return self._team.gather_rows(part, counts)


class ExchangingTeam:
    """Gathers over a transport that joins a home's members, and no other rank."""

    def __init__(self, placement: Placement, transport: Transport) -> None:
        self.member, self.size = placement.member, placement.home_ranks
        self._transport = transport

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        rows, sizes = len(part), [len(part) * width for width in widths]
        pieces = torch.split(self._transport.share(part.view(-1, 1), sizes), sizes)
        return torch.cat([each.view(rows, n) for each, n in zip(pieces, widths, strict=True)], 1)

    def gather_rows(self, part: Tensor, counts: list[int]) -> Tensor:
        return self._transport.share(part, counts)


class TorchTransport:
    """Uses Gloo or NCCL, among the ranks of a torch.distributed group, or else among all."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group, self._is_nccl = group, dist.get_backend(group) == "nccl"

    def team(self, placement: Placement) -> Team:
        if placement.homes == 1:
            return ExchangingTeam(placement, self)
        group, _ = dist.new_subgroups(placement.home_ranks)  # type: ignore[no-untyped-call]
        return ExchangingTeam(placement, TorchTransport(group))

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
        dist.all_to_all_single(out, rows, received, sent, self._group)
        return out

    def share(self, rows: Tensor, counts: list[int]) -> Tensor:
        if self._is_nccl and min(counts) == max(counts) > 0:
            return self.gather(rows)
        return self.exchange(torch.cat([rows] * len(counts)), [len(rows)] * len(counts), counts)

    def gather(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(dist.get_world_size(self._group) * len(rows), rows.shape[1])
        getattr(dist, ALL_GATHER)(out, rows, self._group)
        return out

    def sum_share(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows) // dist.get_world_size(self._group), rows.shape[1])
        getattr(dist, REDUCE_SCATTER)(out, rows, group=self._group)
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

    def team(self, placement: Placement) -> Team:
        return _SharedMemoryTeam(self._backend, self._mesh, placement)


class _SharedMemoryTeam:
    """Uses the same memory as all the ranks, in which each pair of them has streams of its own."""

    def __init__(self, backend: CpuBackend, mesh: _native.Mesh, placement: Placement) -> None:
        self.member, self.size = placement.member, placement.home_ranks
        self._backend, self._mesh = backend, mesh
        self._ranks, self._members = placement.ranks, placement.members

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        return self._backend.gather_columns(self._mesh, part, self._members.start, widths)

    def gather_rows(self, part: Tensor, counts: list[int]) -> Tensor:
        sent, received = map(self._by_rank, ([len(part)] * self.size, counts))
        return self._backend.exchange(self._mesh, part, [0] * self._ranks, sent, received)

    def _by_rank(self, by_member: list[int]) -> list[int]:
        return [0] * self._members.start + by_member + [0] * (self._ranks - self._members.stop)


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
