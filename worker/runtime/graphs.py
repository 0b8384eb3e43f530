"""A forward pass, captured once for each bucket of rows and then replayed.

Invariant: a captured pass reads only `inputs`, the weights and the caches, and writes only the
caches and its result. Every rank captures and replays the same buckets in the same order, since
a graph may hold collectives.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.kernels.interface.transfers import packed_bytes
from paceline.proto.control_pb2 import Limits
from paceline.proto.protocol.step_rows import most_captured_rows
from paceline.worker.model.batch import Batch, Bucket, HostBatch
from paceline.worker.model.decoder import Decoder
from paceline.worker.parallel.placement import Placement

Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
"""Records a function's work on the device. A replay's result lasts until any other replay."""


def buckets_for(limits: Limits) -> list[int]:
    """1, 2, 4, 8, then two to an octave."""
    most = most_captured_rows(limits)
    sizes = {1, 2, 4, *(size << octave for octave in range(14) for size in (8, 12))}
    return [*sorted(size for size in sizes if size < most), most]


def longest_table(limits: Limits, pool_blocks: int) -> int:
    return min(-(-limits.max_model_len // BLOCK_ROWS), pool_blocks)


@dataclass(frozen=True)
class PassSizes:
    """The batches that a set of graphs must be able to take."""

    buckets: list[int]
    slots: int
    table_blocks: int
    placement: Placement = field(default_factory=Placement)
    ids_per_token: int = 1

    @classmethod
    def of_steps(cls, model: Decoder, limits: Limits) -> "PassSizes":
        table, ids = longest_table(limits, model.caches.blocks), model.spec.ids_per_token
        table *= 2 if model.caches.window_blocks else 1
        return cls(buckets_for(limits), limits.max_num_seqs, table, model.placement, ids)

    def bucket(self, rows: int) -> Bucket:
        return Bucket(rows, min(rows, self.slots))

    def idle_batch(self, rows: int) -> HostBatch:
        """All padding, with room for every table."""
        idle = HostBatch(
            [], self.bucket(rows), {}, self.placement, ids_per_token=self.ids_per_token
        )
        blocks = np.zeros(min(rows, self.slots) * self.table_blocks, np.int32)
        idle.arrays = idle.arrays._replace(blocks=blocks)
        return idle


class Graphs:
    """Passes over padded batches. `forward` must give a row for each of its batch's."""

    def __init__(
        self,
        backend: Backend,
        forward: Callable[[Batch], Tensor],
        sizes: PassSizes,
        capture: Capture,
    ) -> None:
        self.sizes, self._backend = sizes, backend
        size = packed_bytes(sizes.idle_batch(sizes.buckets[-1]).arrays)
        self.inputs = torch.empty(size, dtype=torch.uint8, device=backend.device)

        def captured(rows: int) -> Callable[[], Tensor]:
            batch = self._upload_idle(rows)
            return capture(lambda: forward(batch))

        # The largest first, so that the others fit in the memory that it leaves.
        self._replays = {rows: captured(rows) for rows in sizes.buckets[::-1]}
        # A graph's first replay sets it up, and no request should meet that, or a fault in it.
        for rows, replay in self._replays.items():
            self._upload_idle(rows)
            replay()

    def bucket_for(self, rows: int) -> int:
        """0 if none holds so many."""
        buckets = self.sizes.buckets
        return buckets[bisect_left(buckets, rows)] if rows <= buckets[-1] else 0

    def upload(self, host: HostBatch) -> Batch:
        return host.upload(self._backend, self.inputs)

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        rank, results = self.sizes.placement.rank, self._replays[batch.rows.counts[0]]()
        count = host.output_counts[rank]
        if count == host.row_counts[rank]:
            return results[:count]
        return results[batch.output_rows[:count]]

    def _upload_idle(self, rows: int) -> Batch:
        return self.upload(self.sizes.idle_batch(rows))
