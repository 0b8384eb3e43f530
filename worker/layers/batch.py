"""One rank's part of a step, as tensors.

With a bucket, every rank has exactly that many rows, and every array but `blocks` has a size that
depends on the bucket alone. Padding rows are in no span, so they touch no KV, and use no expert.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMetadata, Backend
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.kernels.interface.transfers import Array
from paceline.proto.wire_pb2 import Span
from paceline.worker.parallel.placement import Placement

BlockTables = Mapping[int, "array[int]"]
T = TypeVar("T")


def kv_row(table: Sequence[int], position: int) -> int:
    """A position's row in the whole pool."""
    return table[position // BLOCK_ROWS] * BLOCK_ROWS + position % BLOCK_ROWS


class Bucket(NamedTuple):
    """What each rank's part of a batch is padded to."""

    rows: int
    spans: int


class BatchArrays(NamedTuple, Generic[T]):
    """All that a step uploads. From `span_starts` on they are as in AttentionMetadata."""

    tokens: T
    output_rows: T
    padding: T  # empty without a bucket
    kv_rows: T
    span_starts: T
    positions: T
    recurrence: T
    table_starts: T
    window_starts: T  # as `table_starts`, for the tables of the windows' pool
    blocks: T  # last, so that in a graph's buffer its size moves no other


@dataclass(frozen=True)
class SharedRows:
    """The rows of all the ranks, in order of rank."""

    counts: list[int]
    padding: Tensor | None = None  # not zero for a padding row


@dataclass(frozen=True)
class Batch:
    """On the device."""

    tokens: Tensor
    kv_rows: Tensor  # -1 for padding
    metadata: AttentionMetadata
    window_metadata: AttentionMetadata
    rows: SharedRows
    outputs: SharedRows  # the rows that need logits: `rows` itself if all do, as in a graph
    output_rows: Tensor  # which of this rank's need logits


class HostBatch:
    """A batch before it is uploaded."""

    def __init__(
        self,
        spans: Sequence[Span],
        bucket: Bucket | None,
        tables: BlockTables,
        placement: Placement,
        recurrence: Callable[[Span], tuple[int, int, int]] = lambda _: (0, 0, 0),
        ids_per_token: int = 1,
        window_tables: BlockTables | None = None,
    ) -> None:
        """`recurrence` gives a span's three numbers of that name in AttentionMetadata."""
        self._bucket = bucket
        self.row_counts, self.output_counts = [0] * placement.ranks, [0] * placement.ranks
        own = BatchArrays[list[int]](*([] for _ in BatchArrays._fields))
        own.span_starts.append(end := 0)
        blocks = array("i")  # tables are long, and an array joins them without touching each id
        for span in spans:
            home, outputs = span.home, span.output_rows
            tokens = span.tokens[:] or [0] * ids_per_token  # a fed token is written on the device
            width = len(tokens) // ids_per_token
            self.row_counts[home] += width
            self.output_counts[home] += outputs
            if home == placement.rank:
                table, first = tables[span.slot], span.position
                own.tokens.extend(tokens)
                for position in range(first, first + width):
                    own.positions.append(position)
                    own.kv_rows.append(kv_row(table, position))
                own.span_starts.append(end := end + width)
                own.output_rows.extend(range(end - outputs, end))
                own.table_starts.append(len(blocks))
                own.recurrence.extend(recurrence(span))
                blocks += table
                own.window_starts.append(len(blocks))
                if window_tables:
                    blocks += window_tables[span.slot]
        if bucket:
            self._pad(own, bucket, ids_per_token)
        arrays = BatchArrays[Array](*(np.array(each, np.int32) for each in own))
        self.arrays = arrays._replace(blocks=np.asarray(blocks, np.int32))

    def upload(self, backend: Backend, into: Tensor | None = None) -> Batch:
        own = BatchArrays[Tensor](*backend.upload(self.arrays, into))
        metadata = AttentionMetadata(
            own.span_starts, own.positions, own.recurrence, own.table_starts, own.blocks
        )
        if self._bucket:
            rows = outputs = SharedRows([self._bucket.rows] * len(self.row_counts), own.padding)
        else:
            rows, outputs = SharedRows(self.row_counts), SharedRows(self.output_counts)
            outputs = rows if outputs == rows else outputs
        windows = replace(metadata, table_starts=own.window_starts)
        return Batch(own.tokens, own.kv_rows, metadata, windows, rows, outputs, own.output_rows)

    def _pad(self, own: BatchArrays[list[int]], bucket: Bucket, ids_per_token: int) -> None:
        rows, spans = bucket
        for values, size, filler in (
            (own.tokens, rows * ids_per_token, 0),
            (own.output_rows, rows, 0),
            (own.kv_rows, rows, -1),
            (own.span_starts, spans + 1, own.span_starts[-1]),
            (own.positions, rows, 0),
            (own.recurrence, 3 * spans, 0),
            (own.table_starts, spans, 0),
            (own.window_starts, spans, 0),
        ):
            values += [filler] * (size - len(values))
        for count in self.row_counts:
            own.padding.extend([0] * count + [1] * (rows - count))
