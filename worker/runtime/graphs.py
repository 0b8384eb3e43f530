"""Steps without prefill, captured once for each bucket of rows and then replayed.

Invariant: a captured step reads only `inputs`, the weights and the KV, and writes only the caches
and one buffer of logits. Every rank captures and replays the same buckets in the same order, since
a graph holds collectives.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.kernels.interface.transfers import packed_bytes
from paceline.proto.control_pb2 import Limits
from paceline.worker.model.batch import HostBatch
from paceline.worker.model.decoder import Decoder

Capture = Callable[[Callable[[], None]], Callable[[], None]]
"""Records a function's work on the device, and returns what replays it."""

_ROWS_WORTH_DRAFTING = 512


def buckets_for(limits: Limits) -> list[int]:
    """1, 2, 4, 8, then two to an octave, up to the most rows that a step without prefill has."""
    wanted = min(limits.max_num_seqs * (1 + limits.max_drafts), _ROWS_WORTH_DRAFTING)
    most = min(max(wanted, limits.max_num_seqs), limits.max_num_batched_tokens)
    sizes = {1, 2, 4, *(size << octave for octave in range(14) for size in (8, 12))}
    return [*sorted(size for size in sizes if size < most), most]


class StepGraphs:
    """A captured step for each bucket."""

    def __init__(self, model: Decoder, limits: Limits, capture: Capture) -> None:
        self.buckets = buckets_for(limits)
        self._model = model
        placement, device = model.placement, model.backend.device
        longest_table = -(
            -min(limits.max_model_len, model.caches.blocks * BLOCK_ROWS) // BLOCK_ROWS
        )
        self._all_tables = np.zeros(limits.max_num_seqs * longest_table, np.int32)
        size = packed_bytes(self._idle_batch(self.buckets[-1]).arrays)
        self.inputs = torch.empty(size, dtype=torch.uint8, device=device)
        rows = self.buckets[-1] * placement.ranks if placement.rank == 0 else 0
        self._logits = torch.empty(rows, model.spec.vocab_size, device=device)
        # The largest first, so that the others fit in the memory that it leaves.
        self._replays = {bucket: capture(self._step(bucket)) for bucket in self.buckets[::-1]}

    def bucket_for(self, rows: int) -> int:
        return self.buckets[bisect_left(self.buckets, rows)]

    def replay(self, batch: HostBatch) -> Tensor:
        """The batch must be in `inputs`. On rank 0, its logits, valid until the next replay."""
        self._replays[batch.bucket]()
        placement = self._model.placement
        if placement.rank or placement.ranks == 1:
            return self._logits[: batch.row_counts[0]]
        (rows,) = self._model.backend.upload([batch.live_rows()])
        return self._logits[rows]

    def _idle_batch(self, bucket: int) -> HostBatch:
        model = self._model
        idle = HostBatch([], bucket, {}, model.placement, ids_per_token=model.spec.ids_per_token)
        idle.arrays = idle.arrays._replace(blocks=self._all_tables)
        return idle

    def _step(self, bucket: int) -> Callable[[], None]:
        batch = self._idle_batch(bucket).upload(self._model.backend, self.inputs)

        def step() -> None:
            logits = self._model(batch)
            if self._model.placement.rank == 0:
                self._logits[: len(logits)].copy_(logits)

        return step
