"""Moves tensors between ranks, and knows nothing of what they hold."""

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from paceline.worker.parallel.placement import Placement


class Transport(Protocol):
    """Every rank makes the same calls in the same order, even with nothing to send."""

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends `sent[r]` rows to each rank r in turn, and returns `received[r]` from each."""

    def share(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Every rank's rows, in order of rank."""

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites it with rank 0's."""


class ReducingTransport(Transport, Protocol):
    """Also has collectives for when every rank has as many rows as the others."""

    def gather(self, rows: Tensor) -> Tensor:
        """As `share`."""

    def sum_share(self, rows: Tensor) -> Tensor:
        """This rank's share of the rows, summed over the ranks."""


class TorchTransport:
    """Gloo or NCCL, by way of the process's one torch.distributed group."""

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

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, 0)

    def gather(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(dist.get_world_size() * len(rows), rows.shape[1])
        dist.all_gather_into_tensor(out, rows)
        return out

    def sum_share(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows) // dist.get_world_size(), rows.shape[1])
        dist.reduce_scatter_tensor(out, rows)
        return out
