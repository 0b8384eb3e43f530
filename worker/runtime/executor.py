"""What every rank does with a VerifyCommand and its CommittedRows.

Invariant: a slot's KV is valid exactly below its committed position. Rows of rejected drafts lie
past it, where the next span overwrites them before anything reads them. Recurrent state is
saved after a verify's anchor, and the slot's next span first replays the drafts that were accepted.
"""

import logging
from array import array
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from paceline.common.errors import WireError
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.proto.wire_pb2 import (
    BlockChange,
    CommittedRows,
    Draft,
    Drafts,
    DraftSpan,
    Span,
    VerifyCommand,
)
from paceline.worker.layers.batch import HostBatch
from paceline.worker.model.decoder import Decoder
from paceline.worker.runtime.model_drafter import ModelDrafter
from paceline.worker.runtime.passes import Eager, Graphs, Passes

logger = logging.getLogger(__name__)


class Executor:
    """Runs the model over spans, and keeps each slot's block table and committed position."""

    def __init__(
        self,
        model: Decoder,
        graphs: Graphs | None = None,
        drafter: ModelDrafter | None = None,
        unpadded: Passes | None = None,
    ) -> None:
        self.unpadded = unpadded or Eager(model)
        self.model, self.graphs, self._drafter = model, graphs, drafter
        self.tables: dict[int, array[int]] = {}
        self.window_tables: dict[int, array[int]] = {}  # entries behind a window are stale
        self.positions: dict[int, int] = {}
        self.accepted: dict[int, int] = {}  # drafts of each slot's last verify

    def update_tables(self, message: Draft | VerifyCommand) -> None:
        """Safe to repeat."""
        for slot in message.releases:
            for known in (self.tables, self.window_tables, self.positions, self.accepted):
                known.pop(slot, None)
        for change in message.blocks:
            if max(change.ids, default=0) >= self.model.caches.blocks:
                raise WireError(f"slot {change.slot} was given a block outside the pool")
            table = self.tables.setdefault(change.slot, array("i"))
            table[change.first :] = array("i", change.ids)
            if change.window_ids:
                self._extend_window(change)

    def _extend_window(self, change: BlockChange) -> None:
        if max(change.window_ids) >= self.model.caches.window_blocks:
            raise WireError(f"slot {change.slot} was given a block outside the windows' pool")
        table = self.window_tables.setdefault(change.slot, array("i"))
        table.extend([0] * (change.window_first - len(table)))
        table[change.window_first :] = array("i", change.window_ids)

    def draft(self, draft: Draft) -> Drafts:
        assert self._drafter
        self.update_tables(draft)
        for span in draft.spans:
            width = len(span.tokens) + max(span.count - 1, 0)
            self._check_bounds(span, width)
        try:
            made = self._drafter.draft(draft.spans, self.tables)
        except Exception:
            logger.exception("the drafter failed, so this step has none of its drafts")
            return Drafts()
        drafts = Drafts()
        for span, (ids, odds) in zip(draft.spans, made, strict=True):
            sound = list(takewhile(lambda token: token >= 0, ids[: span.count]))
            drafts.drafts.add(ids=sound, odds=odds[: len(sound)])
        return drafts

    def forward(
        self, verify: VerifyCommand, feed: tuple[Tensor, list[int]] | None = None
    ) -> Tensor:
        """On rank 0, the logits of all the spans' output rows.

        For a fed step, rank 0 gives the last step's picks, and each span's row among them.
        """
        self.update_tables(verify)
        for span in (spans := verify.spans[:]):
            if (position := span.position) != self.positions.get(span.slot, position):
                raise WireError(f"slot {span.slot} does not go on from its committed position")
            self._check_bounds(span, span.width)
            held = len(self.window_tables.get(span.slot, ())) * BLOCK_ROWS
            if self.model.caches.window_blocks and position + span.width > held:
                raise WireError(f"slot {span.slot} has rows beyond its window's blocks")
        graphs = self.graphs if verify.bucket else None
        if verify.bucket and (graphs is None or verify.bucket not in graphs.sizes.buckets):
            raise WireError(f"no graph was captured for {verify.bucket} rows")
        model = self.model
        host = HostBatch(
            spans,
            graphs.sizes.bucket(verify.bucket) if graphs else None,
            self.tables,
            model.placement,
            lambda span: (model.caches.entry(span.slot), *self._recurrence(span)),
            model.spec.ids_per_token,
            self.window_tables,
        )
        passes = graphs or self.unpadded
        batch = passes.upload(host)
        if verify.fed and spans:
            self._feed(batch.tokens, host.row_counts, feed)
        own = [span for span in spans if span.prefill and span.home == model.placement.rank]
        for span in own:
            if span.HasField("restore"):
                model.caches.restore(span.slot, span.restore)
        hidden = passes.run(host, batch)
        for span in own:
            if span.HasField("snapshot"):
                model.caches.take_snapshot(span.slot, span.snapshot)
        return model.logits(hidden, host.output_counts)

    def commit(self, verify: VerifyCommand, verdict: CommittedRows) -> None:
        for span, rows in zip(verify.spans, verdict.committed_rows, strict=True):
            self.positions[slot := span.slot] = span.position + rows
            self.accepted[slot] = 0 if span.prefill else rows - 1

    def _recurrence(self, span: Span) -> tuple[int, int]:
        return self.accepted.get(span.slot, 0), span.width if span.prefill else 1

    def _feed(self, own: Tensor, counts: list[int], feed: tuple[Tensor, list[int]] | None) -> None:
        rank, own = self.model.placement.rank, own.view(-1, self.model.spec.ids_per_token)
        tokens = own.new_empty(sum(counts), own.shape[1])
        if feed:
            (rows,) = self.model.backend.upload([np.array(feed[1], np.int32)])
            # A pick that failed is -1. Its span runs on token 0, and is discarded as an over-run.
            tokens = feed[0][rows].clamp_min(0).view_as(tokens)
        self.model.dispatcher.broadcast(tokens)
        own[: counts[rank]] = torch.split(tokens, counts)[rank]

    def _check_bounds(self, span: Span | DraftSpan, width: int) -> None:
        """The kernels trust their indices, so a bad one must stop here."""
        if span.position + width > len(self.tables.get(span.slot, ())) * BLOCK_ROWS:
            raise WireError(f"slot {span.slot} has rows beyond its blocks")
        if max(span.tokens[:] or (0,)) >= self.model.embedding.outputs:
            raise WireError(f"slot {span.slot} has a token outside the vocabulary")
