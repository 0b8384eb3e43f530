"""The ways to run a model over a batch. All give the same bits.

Invariant: a captured pass reads only `inputs`, the weights and the caches, and writes only the
caches and its result. Every rank captures and replays the same buckets in the same order, since
a graph may hold collectives.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from paceline.common.errors import WireError
from paceline.kernels.cpu.queue import Recording
from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.kernels.interface.transfers import Array, packed_bytes
from paceline.proto.control_pb2 import Limits
from paceline.proto.limits import home_slots, most_captured_rows
from paceline.worker.layers.batch import Batch, BlockTables, Bucket, HostBatch, RowCounts
from paceline.worker.model.decoder import Decoder
from paceline.worker.parallel.placement import Placement

Record = Callable[[Callable[[], Tensor]], Recording]
"""Runs a function once, and keeps what it did."""

Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
"""Records a function's work on the device. A replay's result lasts until any other replay."""

MOST_RECORDED_BYTES = 64 << 20
_MOST_SHAPES = 256
_BYTES_FOR_A_HIDDEN_VALUE = 40  # about what one layer's outputs come to


class Passes(Protocol):
    """One way to run a model. A fed step writes its tokens between the two calls."""

    def upload(self, host: HostBatch) -> Batch: ...

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        """Returns the results for this rank's output rows, which last until the next run.

        The batch must be the last that was uploaded.
        """


def check_counts(host: HostBatch, placement: Placement) -> None:
    """The exchanges trust the counts, so ours must be those of our spans."""
    rows, outputs = host.row_counts, host.output_counts
    if not len(rows) == len(outputs) == placement.homes:
        raise WireError("a command does not count every home's rows")
    if (rows[placement.home], outputs[placement.home]) != (host.rows, host.output_rows):
        raise WireError("a command's spans are not the rows that its home offered")


class Eager:
    """Python launches every kernel."""

    def __init__(self, model: Decoder) -> None:
        self._model = model

    def upload(self, host: HostBatch) -> Batch:
        return host.upload(self._model.backend)

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        return self._model.forward(batch)


class _Recorded(NamedTuple):
    inputs: list[Array]  # the memory of `batch`
    batch: Batch
    recording: Recording


class Replays:
    """Records each shape of batch as it is, since on a CPU padding would cost arithmetic.

    A shape is recorded when it comes a second time. Each rank decides alone, since a replay makes
    the same exchanges as the pass itself.
    """

    def __init__(self, model: Decoder, record: Record) -> None:
        self._model, self._record = model, record
        row_bytes = _BYTES_FOR_A_HIDDEN_VALUE * model.spec.hidden_size * len(model.spec.layers)
        # Beside so many rows' arithmetic, Python's time is too little to save.
        most_rows = MOST_RECORDED_BYTES // 2 // row_bytes
        self._most_rows = min(most_rows, model.most_dense_rows)  # A sparse exchange reads values.
        self._shapes: OrderedDict[Hashable, _Recorded | None] = OrderedDict()  # the oldest first
        self.nbytes = 0

    def upload(self, host: HostBatch) -> Batch:
        if recorded := self._shapes.get(shape := _shape_of(host)):
            for own, new in zip(recorded.inputs, host.arrays, strict=True):
                own[: len(new)] = new
            return recorded.batch
        if shape in self._shapes:
            host.make_room(_room_for_blocks(host))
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


def _shape_of(host: HostBatch) -> Hashable:
    return *host.row_counts, *host.output_counts, host.spans, _room_for_blocks(host)


def _room_for_blocks(host: HostBatch) -> int:
    """The room doubles as the tables grow, so that a shape lasts for many steps."""
    return 1 << (len(host.blocks) - 1).bit_length()


def buckets_for(limits: Limits) -> list[int]:
    """Lists the rows of each graph: 1, 2, 4, 8, and then two sizes to an octave."""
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
    homes: int = 1
    ids_per_token: int = 1
    cache_groups: int = 1

    @classmethod
    def of_steps(cls, model: Decoder, limits: Limits) -> "PassSizes":
        table, ids = longest_table(limits, model.caches.blocks), model.spec.ids_per_token
        buckets, groups = buckets_for(limits), len(model.caches.groups)
        return cls(buckets, home_slots(limits), table, model.placement.homes, ids, groups)

    def bucket(self, rows: int) -> Bucket:
        return Bucket(rows, min(rows, self.slots))

    def idle_batch(self, rows: int) -> HostBatch:
        """Returns a batch that is all padding, with room for every table."""
        bucket = self.bucket(rows)
        groups: list[BlockTables] = [{}] * self.cache_groups
        counts = RowCounts([0] * self.homes, [0] * self.homes)
        idle = HostBatch([], bucket, groups, ids_per_token=self.ids_per_token, counts=counts)
        idle.make_room(bucket.spans * self.cache_groups * self.table_blocks)
        return idle


class Graphs:
    """Captures a pass once for each bucket of rows, and replays it over padded batches.

    `forward` must give a row for each of its batch's.
    """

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

        # The largest goes first, so that the others fit in the memory that it leaves.
        self._replays = {rows: captured(rows) for rows in sizes.buckets[::-1]}
        # A graph's first replay sets it up, and no request should meet that, or a fault in it.
        for rows, replay in self._replays.items():
            self._upload_idle(rows)
            replay()

    def bucket_for(self, rows: int) -> int:
        """Returns the smallest bucket that holds so many rows, or 0 if none does."""
        buckets = self.sizes.buckets
        return buckets[bisect_left(buckets, rows)] if rows <= buckets[-1] else 0

    def upload(self, host: HostBatch) -> Batch:
        return host.upload(self._backend, self.inputs)

    def run(self, host: HostBatch, batch: Batch) -> Tensor:
        results, count = self._replays[batch.rows.counts[0]](), host.output_rows
        if count == host.rows:
            return results[:count]
        return results[batch.output_rows[:count]]

    def _upload_idle(self, rows: int) -> Batch:
        return self.upload(self.sizes.idle_batch(rows))
