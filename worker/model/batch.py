"""One rank's part of a step, as tensors.

With a bucket, every rank has exactly that many rows, and every array but the last has a size that
depends on the bucket alone. The spare rows are in no span, so they touch no KV, and use no expert.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMetadata, Backend
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.kernels.interface.transfers import Array
from paceline.proto.wire_pb2 import Span
from paceline.worker.parallel.transport import Group

BlockTables = Mapping[int, "array[int]"]


def place_of(table: Sequence[int], position: int) -> int:
    """A position's row in the whole pool."""
    return table[position // BLOCK_ROWS] * BLOCK_ROWS + position % BLOCK_ROWS


@dataclass(frozen=True)
class SharedRows:
    """The rows of all the ranks, in order of rank."""

    counts: list[int]
    padding: Tensor | None = None  # not zero for a spare row


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    places: Tensor  # -1 for a spare row
    metadata: AttentionMetadata
    rows: SharedRows
    output_rows: Tensor | None  # those of this rank's rows that need logits; None for all
    outputs: SharedRows


class HostBatch:
    def __init__(
        self,
        spans: Sequence[Span],
        bucket: int,
        tables: BlockTables,
        group: Group,
        recurrence: Callable[[Span], tuple[int, int]] = lambda _: (0, 0),
        ids_per_token: int = 1,
    ) -> None:
        """`recurrence` gives a span's rows to replay and to keep, as in AttentionMetadata."""
        self.bucket = bucket
        self.row_counts, self._output_counts = [0] * group.size, [0] * group.size
        lists: list[list[int]] = [[] for _ in range(6)]
        tokens, places, positions, outputs, table_starts, orders = lists
        starts, blocks = [0], array("i")
        for span in spans:
            own = span.tokens or [0] * ids_per_token  # a fed token is written in on the device
            width = len(own) // ids_per_token
            self.row_counts[span.home] += width
            self._output_counts[span.home] += span.output_rows
            if span.home == group.rank:
                table, rows = tables[span.slot], range(span.position, span.position + width)
                tokens += own
                positions += rows
                places += [place_of(table, position) for position in rows]
                outputs += range(len(positions) - span.output_rows, len(positions))
                starts.append(len(positions))
                table_starts.append(len(blocks))
                orders += (span.slot, *recurrence(span))
                blocks += table
        selection: list[int] | Array = outputs
        if bucket:
            starts += [len(positions)] * (bucket + 1 - len(starts))
            places += [-1] * (bucket - len(places))
            orders += [0] * (3 * bucket - len(orders))
            tokens += [0] * (ids_per_token * bucket - len(tokens))
            for values in (positions, table_starts):
                values += [0] * (bucket - len(values))
            selection = (np.arange(bucket) >= np.array(self.row_counts)[:, None]).ravel()
        parts = tokens, selection, places, starts, positions, orders, table_starts, blocks
        self.arrays = [np.asarray(part, np.int32) for part in parts]

    def live_rows(self) -> Array:
        """Where the real rows lie among all the ranks' buckets."""
        return np.flatnonzero(self.arrays[1] == 0)

    def on_device(self, tensors: list[Tensor]) -> Batch:
        """`tensors` are the uploaded `arrays`."""
        tokens, selection, places, *metadata = tensors
        if self.bucket:
            rows = SharedRows([self.bucket] * len(self.row_counts), selection)
            return Batch(tokens, places, AttentionMetadata(*metadata), rows, None, rows)
        rows, outputs = SharedRows(self.row_counts), SharedRows(self._output_counts)
        return Batch(tokens, places, AttentionMetadata(*metadata), rows, selection, outputs)


def local_batch(
    backend: Backend, spans: Sequence[Span], tables: BlockTables, earlier_drafts: int | None = None
) -> Batch:
    """A drafter's pass on this rank alone: over known tokens, or over drafts that follow others."""

    def recurrence(span: Span) -> tuple[int, int]:
        return (0, len(span.tokens)) if earlier_drafts is None else (earlier_drafts, 0)

    batch = HostBatch(spans, 0, tables, Group(), recurrence)
    return batch.on_device(backend.upload(batch.arrays))
