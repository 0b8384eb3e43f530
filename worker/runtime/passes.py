"""The ways to run a model over a batch. All give the same bits.

A forward pass, captured once for each bucket of rows and then replayed.

Invariant: a captured pass reads only `inputs`, the weights and the caches, and writes only the
caches and its result. Every rank captures and replays the same buckets in the same order, since
a graph may hold collectives.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.cpu.queue import Recording
from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.kernels.interface.transfers import packed_bytes
from paceline.proto.control_pb2 import Limits
from paceline.proto.limits import most_captured_rows
from paceline.worker.layers.batch import Batch, BatchArrays, Bucket, HostBatch
from paceline.worker.model.decoder import Decoder
from paceline.worker.parallel.placement import Placement

Record = Callable[[Callable[[], Tensor]], Recording]
"""Runs a function once, and keeps what it did."""

MOST_RECORDED_BYTES = 64 << 20
_MOST_SHAPES = 256
_BYTES_FOR_A_HIDDEN_VALUE = 40  # about what one layer's outputs come to


class Passes(Protocol):
    def upload(self, host: HostBatch) -> Batch: ...

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        """The results for this rank's output rows, which last until the next run.

        The batch must be the last that was uploaded.
        """


class Eager:
    """Python launches every kernel."""

    def __init__(self, model: Decoder) -> None:
        self._model = model

    def upload(self, host: HostBatch) -> Batch:
        return host.upload(self._model.backend)

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        return self._model.forward(batch)


class _Recorded(NamedTuple):
    inputs: BatchArrays[np.ndarray]  # the memory of `batch`
    batch: Batch
    recording: Recording


class Replays:
    """For a CPU, where padding would cost arithmetic: it records each shape of batch as it is.

    A shape is recorded when it comes a second time. Each rank decides alone, since a replay makes
    the same exchanges as the pass itself.
    """

    def __init__(self, model: Decoder, record: Record) -> None:
        self._model, self._record = model, record
        row_bytes = _BYTES_FOR_A_HIDDEN_VALUE * model.spec.hidden_size * len(model.spec.layers)
        # Beside so many rows' arithmetic, Python's time is too little to save.
        self._most_rows = MOST_RECORDED_BYTES // 2 // row_bytes
        self._shapes: OrderedDict[Hashable, _Recorded | None] = OrderedDict()  # the oldest first
        self.nbytes = 0

    def upload(self, host: HostBatch) -> Batch:
        if recorded := self._shapes.get(shape := _shape_of(host)):
            for own, new in zip(recorded.inputs, host.arrays, strict=True):
                own[: len(new)] = new
            return recorded.batch
        if shape in self._shapes:
            host.arrays = host.arrays._replace(blocks=np.resize(host.arrays.blocks, shape[-1]))
        return host.upload(self._model.backend)

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        if (shape := _shape_of(host)) not in self._shapes:
            if sum(host.row_counts) <= self._most_rows:
                self._remember(shape, None)
            return self._model.forward(batch)
        self._shapes.move_to_end(shape)
        if recorded := self._shapes[shape]:
            return recorded.recording.replay()
        recording = self._record(lambda: self._model.forward(batch))
        self.nbytes += recording.nbytes
        self._remember(shape, _Recorded(host.arrays, batch, recording))
        return recording.result

    def _remember(self, shape: Hashable, recorded: _Recorded | None) -> None:
        self._shapes[shape] = recorded
        while len(self._shapes) > _MOST_SHAPES or self.nbytes > MOST_RECORDED_BYTES:
            _, oldest = self._shapes.popitem(last=False)
            self.nbytes -= oldest.recording.nbytes if oldest else 0


def _shape_of(host: HostBatch) -> tuple[int, ...]:
    """It ends with the room for block tables, which doubles as they grow."""
    spans, room = len(host.arrays.table_starts), 1 << (len(host.arrays.blocks) - 1).bit_length()
    return *host.row_counts, *host.output_counts, spans, room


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
