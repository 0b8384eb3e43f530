"""One rank's part of a step, as tensors.

With a bucket, every rank has exactly that many rows, and every array but `blocks` has a size that
depends on the bucket alone. Padding rows are in no span, so they touch no KV, and use no expert.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMetadata, Backend
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.kernels.interface.transfers import Array
from paceline.proto.limits import MAIN_GROUP
from paceline.proto.wire_pb2 import Span

BlockTables = Mapping[int, "array[int]"]
"""Each slot's block table in one cache group."""

T = TypeVar("T")


@dataclass(frozen=True)
class SharedRows:
    """The rows of all the homes, in order of home."""

    counts: list[int]
    padding: Tensor | None = None  # not zero for a padding row


@dataclass(frozen=True)
class Batch:
    """The rows that one forward pass runs on this rank, once they are on the device."""

    tokens: Tensor
    rotary_positions: Tensor  # For text they are the positions in the cache, and share that tensor.
    kv_rows: Tensor  # in the main group's pool; -1 for padding
    metadata: list[AttentionMetadata]  # for each cache group
    rows: SharedRows
    outputs: SharedRows  # the rows that need logits: `rows` itself if all do, as in a graph
    output_rows: Tensor  # which of this rank's need logits


class Bucket(NamedTuple):
    """The sizes that each rank's part of a batch is padded to."""

    rows: int
    spans: int


class RowCounts(NamedTuple):
    """Each home's rows in a pass, and how many of them need logits."""

    rows: list[int]
    output_rows: list[int]


class BatchArrays(NamedTuple, Generic[T]):
    """The arrays whose size a bucket fixes. From `span_starts` on they are AttentionMetadata's."""

    tokens: T
    output_rows: T
    padding: T  # empty without a bucket
    kv_rows: T
    span_starts: T
    positions: T
    recurrence: T


_OWN_ARRAYS = len(BatchArrays._fields)


class HostBatch:
    """A batch before it is uploaded."""

    def __init__(
        self,
        spans: Sequence[Span],
        bucket: Bucket | None,
        groups: Sequence[BlockTables],
        recurrence: Callable[[Span], tuple[int, int, int]] = lambda _: (0, 0, 0),
        ids_per_token: int = 1,
        counts: RowCounts | None = None,
    ) -> None:
        """`recurrence` gives a span's three numbers of that name in AttentionMetadata.

        Without `counts`, there is no other rank.
        """
        self._bucket = bucket
        own = BatchArrays[list[int]](*([] for _ in range(_OWN_ARRAYS)))
        own.span_starts.append(end := 0)
        slots, main_tables = [], groups[MAIN_GROUP]
        for span in spans:
            tokens = span.tokens[:] or [0] * ids_per_token  # A fed token is written on the device.
            width = len(tokens) // ids_per_token
            slots.append(slot := span.slot)
            table, first = main_tables[slot], span.position
            own.tokens.extend(tokens)
            for position in range(first, first + width):
                own.positions.append(position)
                own.kv_rows.append(kv_row(table, position))
            own.span_starts.append(end := end + width)
            own.output_rows.extend(range(end - span.output_rows, end))
            own.recurrence.extend(recurrence(span))
        self.rows, self.output_rows = end, len(own.output_rows)
        self.row_counts, self.output_counts = counts or ([self.rows], [self.output_rows])
        if bucket:
            self._pad(own, bucket, ids_per_token)
        self.spans = bucket.spans if bucket else len(slots)
        table_starts, self.blocks = _join_tables(groups, slots, self.spans)
        self._fixed = [np.array(each, np.int32) for each in (*own, *table_starts)]

    @property
    def arrays(self) -> list[Array]:
        """Lists what is uploaded. Blocks come last, so in a graph's buffer they move no other."""
        return [*self._fixed, self.blocks]

    def make_room(self, blocks: int) -> None:
        """Lengthens the array of blocks, so that later batches can be written over this one."""
        self.blocks = np.resize(self.blocks, blocks)

    def upload(self, backend: Backend, into: Tensor | None = None) -> Batch:
        *fixed, blocks = backend.upload(self.arrays, into)
        own = BatchArrays(*fixed[:_OWN_ARRAYS])
        metadata = [
            AttentionMetadata(own.span_starts, own.positions, own.recurrence, table_starts, blocks)
            for table_starts in fixed[_OWN_ARRAYS:]
        ]
        if self._bucket:
            rows = outputs = SharedRows([self._bucket.rows] * len(self.row_counts), own.padding)
        else:
            rows, outputs = SharedRows(self.row_counts), SharedRows(self.output_counts)
            outputs = rows if outputs == rows else outputs
        return Batch(
            own.tokens, own.positions, own.kv_rows, metadata, rows, outputs, own.output_rows
        )

    def _pad(self, own: BatchArrays[list[int]], bucket: Bucket, ids_per_token: int) -> None:
        rows, spans = bucket
        for values, size, filler in (
            (own.tokens, rows * ids_per_token, 0),
            (own.output_rows, rows, 0),
            (own.kv_rows, rows, -1),
            (own.span_starts, spans + 1, own.span_starts[-1]),
            (own.positions, rows, 0),
            (own.recurrence, 3 * spans, 0),
        ):
            values += [filler] * (size - len(values))
        for count in self.row_counts:
            own.padding.extend([0] * count + [1] * (rows - count))


def kv_row(table: Sequence[int], position: int) -> int:
    """Returns a position's row in the whole pool."""
    return table[position // BLOCK_ROWS] * BLOCK_ROWS + position % BLOCK_ROWS


def _join_tables(
    groups: Sequence[BlockTables], slots: list[int], spans: int
) -> tuple[list[list[int]], Array]:
    """Returns where each group's tables start, padded to `spans`, and all the tables in a row."""
    blocks = array("i")  # Tables are long, and an array joins them without touching each id.
    table_starts = [[0] * spans for _ in groups]
    for tables, starts in zip(groups, table_starts, strict=True):
        for index, slot in enumerate(slots):
            starts[index] = len(blocks)
            blocks += tables[slot]
    return table_starts, np.asarray(blocks, np.int32)
