"""What a model drafter does for a home's sequences. Its KV lies in the target's blocks.

Most run whole on the home's first member. They have no collectives, so a failure costs only that
home's drafts. The MTP head is too large for that, and is split over the ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Sampling
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.kernels.interface.noise import noise_key
from paceline.kernels.interface.transfers import Array
from paceline.proto.control_pb2 import Limits
from paceline.proto.limits import home_slots
from paceline.proto.wire_pb2 import Admission, Span
from paceline.worker.layers.batch import Batch, BlockTables, HostBatch, RowCounts
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.model.decoder import HiddenStateHook
from paceline.worker.runtime.passes import Capture, Graphs, PassSizes, check_counts, longest_table

MOST_CAPTURED_ROWS = 512


@dataclass(slots=True)
class DraftSpan:
    """Asks for one sequence's drafts, which are sampled with the sequence's own settings."""

    slot: int
    position: int
    # These start at `position`, and are unread. If there are drafts, the last is the anchor.
    tokens: Sequence[int]
    count: int  # of drafts to make; with 0 it only catches up
    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    top_k: int = 0
    seed: int = 0


class Drafted(NamedTuple):
    """One span's drafts. It has at least the span's count of tokens, where -1 stands for none."""

    tokens: Sequence[int]
    odds: Sequence[float] = ()  # as in Proposal


class ModelDrafter(HiddenStateHook, Protocol):
    """A drafter with weights. It is built from a LoadContext, its spec and the target's parts."""

    passes: "DrafterPasses"
    catches_up: bool  # a span may have tokens before its anchor

    def draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[Drafted]: ...


class LatestDrafts(NamedTuple):
    """The drafts that the last pass made, one for each span, still on the device."""

    number: int  # of the drafts before them
    tokens: Tensor


class DrafterPasses:
    """Runs a drafter's forward passes, by graphs where it has them.

    `forward` gives the final hidden states of a batch's output rows, and also gets `carried_size`
    fp32 values for each row. With `block_rows`, each span has so many rows.
    """

    def __init__(
        self,
        load: LoadContext,
        forward: Callable[[Batch, Tensor | None], Tensor],
        *,
        carried_size: int = 0,
        block_rows: int = 1,
    ) -> None:
        self._backend, self._caches, self._forward = load.backend, load.caches, forward
        self._carried_size, self._block_rows = carried_size, block_rows
        self._placement = load.dispatcher.placement
        self._graphs: Graphs | None = None

    def capture(self, limits: Limits, pool_blocks: int, capture: Capture) -> None:
        rows = self._block_rows
        possible = limits.max_num_batched_tokens if rows == 1 else home_slots(limits)
        most = min(MOST_CAPTURED_ROWS // rows, possible)
        buckets = sorted({rows * min(1 << power, most) for power in range(most.bit_length() + 1)})
        table = longest_table(limits, pool_blocks) + -(-rows // BLOCK_ROWS)
        self._carried = torch.zeros(buckets[-1], self._carried_size, device=self._backend.device)
        self._graphs = Graphs(
            self._backend,
            lambda batch: self._forward(batch, self._carried[: len(batch.tokens)]),
            PassSizes(buckets, home_slots(limits), table, self._placement.homes),
            capture,
        )

    def counts_alike(self, spans: Sequence[Span]) -> RowCounts:
        """Returns the counts of a pass in which every home that shares it has such spans."""
        rows, homes = sum(len(span.tokens) or 1 for span in spans), self._placement.homes
        return RowCounts([rows] * homes, [sum(span.output_rows for span in spans)] * homes)

    def run(
        self,
        spans: Sequence[Span],
        tables: BlockTables,
        carried: Tensor | None = None,
        drafts: LatestDrafts | None = None,
        counts: RowCounts | None = None,
    ) -> Tensor:
        """Runs one pass over the spans' tokens, or else over the `drafts`."""

        def recurrence(span: Span) -> tuple[int, int, int]:
            entry = self._caches.entry(span.slot)
            return (entry, drafts.number, 0) if drafts else (entry, 0, len(span.tokens))

        counts = counts or self.counts_alike(spans)
        rows, most = counts.rows[self._placement.home], max(counts.rows)
        graphs = self._graphs if self._graphs and self._graphs.bucket_for(most) else None
        bucket = graphs.sizes.bucket(graphs.bucket_for(most)) if graphs else None
        host = HostBatch(spans, bucket, [tables], recurrence, counts=counts)
        check_counts(host, self._placement)
        batch = host.upload(self._backend, graphs.inputs if graphs else None)
        if drafts:  # A failed sample is -1.
            torch.clamp_min(drafts.tokens, 0, out=batch.tokens[:rows])
        if graphs is None:
            return self._forward(batch, None if carried is None else carried.float())
        if carried is not None and self._carried_size:
            self._carried[:rows] = carried
        return graphs.run(host, batch)


def draft_span(admission: Admission, position: int, tokens: Sequence[int], count: int) -> DraftSpan:
    options = admission.parameters.options
    sampling = options.temperature, options.top_p, options.min_p, options.top_k, options.seed
    return DraftSpan(admission.slot, position, tokens, count, *sampling)


def sound_drafts(spans: Sequence[DraftSpan], made: Sequence[Drafted]) -> list[Drafted]:
    """Cuts each span's drafts to its count, or at the first that could not be sampled."""
    drafts = []
    for span, (ids, odds) in zip(spans, made, strict=True):
        sound = list(takewhile(lambda token: token >= 0, ids[: span.count]))
        drafts.append(Drafted(sound, odds[: len(sound)]))
    return drafts


def sample_drafts(
    backend: Backend, logits: Tensor, rows: Sequence[tuple[DraftSpan, int]]
) -> Tensor:
    """Samples each row as a span's draft of some index, with the noise that the target will use."""
    arrays: list[Array] = [
        np.array([(s.temperature, s.top_p, s.min_p) for s, _ in rows], np.float32),
        np.array([span.top_k for span, _ in rows], np.int32),
        np.array([draft_key(span, index) for span, index in rows], np.int64),
    ]
    return backend.sample(logits, Sampling(*backend.upload(arrays)))


def draft_key(span: DraftSpan, index: int) -> int:
    return noise_key(span.seed, span.position + len(span.tokens) + index)
