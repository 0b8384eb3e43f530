"""The group of ranks: who holds which experts, and how rows travel between them.

Invariant: every size comes from `counts`, the rows of each rank, which all ranks work out from
the same Verify. A rank with no rows still takes part.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    joined: bool = False  # a lone rank need not be

    def join(self, library: str, device: torch.device, store: Store) -> "Group":
        dist.init_process_group(
            library,
            store=store,
            rank=self.rank,
            world_size=self.size,
            device_id=device if library == "nccl" else None,
        )
        return Group(self.rank, self.size, joined=True)

    def least(self, value: int, device: torch.device) -> int:
        """Of all the ranks' values. It waits for the device, so it is for start-up only."""
        values = self.share_rows(torch.tensor([[value]], device=device), [1] * self.size)
        return int(values.min())

    def share(self, total: int, rank: int) -> range:
        """A rank's experts, or rows of the head: the one table for both loading and dispatch."""
        return range(total * rank // self.size, total * (rank + 1) // self.size)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites it with rank 0's."""
        if self.joined:
            dist.broadcast(tensor, 0)

    def share_rows(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Every rank's rows, in order of rank."""
        if not self.joined:
            return rows
        return self._exchange(torch.cat([rows] * self.size), [len(rows)] * self.size, counts)

    def return_rows(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Sends one result for each shared row to its home: `[ranks, own rows, columns]`."""
        own = counts[self.rank]
        if self.joined:
            rows = self._exchange(rows, counts, [own] * self.size)
        return rows.view(self.size, own, rows.shape[1])

    def gather_columns(self, part: Tensor, columns: int) -> Tensor:
        """Joins each rank's share of the columns on rank 0. Other ranks get their part back."""
        rows = part.shape[0]
        if not self.joined or rows == 0:
            return part
        nothing = [0] * self.size
        sizes = [rows * len(self.share(columns, rank)) for rank in range(self.size)]
        sent = [part.numel(), *nothing[1:]]
        parts = self._exchange(part.view(-1, 1), sent, nothing if self.rank else sizes)
        if self.rank:
            return part
        return torch.cat([each.view(rows, -1) for each in torch.split(parts, sizes)], dim=1)

    @staticmethod
    def _exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        # Gloo's all-to-all takes one round trip; its all-reduce and all-gather take several.
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows, received, sent)
        return out
