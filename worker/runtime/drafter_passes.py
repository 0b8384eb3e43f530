"""A drafter's forward passes on this rank alone, by graphs where it has them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.control_pb2 import Limits
from paceline.proto.wire_pb2 import Span
from paceline.worker.model.batch import Batch, BlockTables, HostBatch
from paceline.worker.parallel.placement import Placement
from paceline.worker.runtime.graphs import Capture, Graphs, PassSizes, longest_table

MOST_CAPTURED_ROWS = 512


class DrafterPasses:
    """`forward` gives the final hidden states of a batch's output rows.

    It also gets `carried_size` fp32 values for each row. With `block_rows`, each span has so many.
    """

    def __init__(
        self,
        backend: Backend,
        forward: Callable[[Batch, Tensor | None], Tensor],
        *,
        carried_size: int = 0,
        block_rows: int = 1,
    ) -> None:
        self._backend, self._forward = backend, forward
        self._carried_size, self._block_rows = carried_size, block_rows
        self._graphs: Graphs | None = None

    def capture(self, limits: Limits, pool_blocks: int, capture: Capture) -> None:
        rows = self._block_rows
        possible = limits.max_num_batched_tokens if rows == 1 else limits.max_num_seqs
        most = min(MOST_CAPTURED_ROWS // rows, possible)
        buckets = sorted({rows * min(1 << power, most) for power in range(most.bit_length() + 1)})
        table = longest_table(limits, pool_blocks) + -(-rows // BLOCK_ROWS)
        self._carried = torch.zeros(buckets[-1], self._carried_size, device=self._backend.device)
        self._graphs = Graphs(
            self._backend,
            lambda batch: self._forward(batch, self._carried[: len(batch.tokens)]),
            PassSizes(buckets, limits.max_num_seqs, table),
            capture,
        )

    def run(
        self,
        spans: Sequence[Span],
        tables: BlockTables,
        carried: Tensor | None = None,
        drafts: tuple[int, Tensor] | None = None,
    ) -> Tensor:
        """Over the spans' tokens, or else over `drafts`: their index, and one for each span."""

        def recurrence(span: Span) -> tuple[int, int, int]:
            return (span.slot, drafts[0], 0) if drafts else (span.slot, 0, len(span.tokens))

        rows = len(spans) if drafts else sum(len(span.tokens) for span in spans)
        graphs = self._graphs if self._graphs and self._graphs.bucket_for(rows) else None
        bucket = graphs.sizes.bucket(graphs.bucket_for(rows)) if graphs else None
        host = HostBatch(spans, bucket, tables, Placement(), recurrence)
        batch = host.upload(self._backend, graphs.inputs if graphs else None)
        if drafts:  # a pick that failed is -1
            torch.clamp_min(drafts[1], 0, out=batch.tokens[:rows])
        if graphs is None:
            return self._forward(batch, None if carried is None else carried.float())
        if carried is not None and self._carried_size:
            self._carried[:rows] = carried
        return graphs.run(host, batch)
