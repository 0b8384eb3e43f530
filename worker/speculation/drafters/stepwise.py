"""Drafters that make one token a pass: a smaller model, or the target's MTP head.

They do no work while a sequence drafts nothing. A span brings them up to date first, and the rows
of their own drafts are overwritten by the next one.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMask, Backend, Matrix
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.control_pb2 import Limits
from paceline.proto.wire_pb2 import DraftSpan, Span
from paceline.worker.model.attention import Attention, Rotary
from paceline.worker.model.batch import Batch, BlockTables, local_batch, place_of
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.mlp import make_mlp
from paceline.worker.model.norm import RmsNorm
from paceline.worker.runtime.model_drafter import sample_drafts


class Stepwise:
    _backend: Backend
    _head: Matrix
    _logit_scale = 1.0

    def _forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """The output rows' final hidden states. `previous` holds those that led to the rows."""
        raise NotImplementedError

    def _before(self, spans: Sequence[DraftSpan], tables: BlockTables) -> Tensor | None:
        return None

    def draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[list[int]]:
        backend, picks = self._backend, []
        # The longest first, so that the spans still drafting are always the leading rows.
        ordered = sorted(spans, key=lambda span: -span.count)
        rows = [
            Span(slot=s.slot, position=s.position, tokens=s.tokens, output_rows=min(s.count, 1))
            for s in ordered
        ]
        hidden = self._forward(local_batch(backend, rows, tables), self._before(ordered, tables))
        for index in range(ordered[0].count):
            live = [(span, index) for span in ordered[: len(hidden)]]
            logits = backend.linear(hidden, self._head, self._logit_scale)
            picks.append(sample_drafts(backend, logits, live))
            rows = [
                Span(slot=s.slot, position=s.position + len(s.tokens) + index, output_rows=1)
                for s in ordered
                if s.count > index + 1
            ]
            if rows:
                batch = local_batch(backend, rows, tables, earlier_drafts=index)
                batch = replace(batch, tokens=picks[-1][: len(rows)].clamp_min(0))
                hidden = self._forward(batch, hidden[: len(rows)].float())
        passes = backend.download(picks).get()
        drafts = {
            s.slot: [int(each[i]) for each in passes[: s.count]] for i, s in enumerate(ordered)
        }
        return [drafts[span.slot] for span in spans]


class DraftModel(Stepwise):
    tapped_layers: tuple[int, ...] = ()

    def __init__(self, load: LoadContext, limits: Limits) -> None:
        self._model, self._backend = Decoder(load), load.backend
        self._head, self._logit_scale = self._model.whole_head(load), load.config.logit_scale
        self._model.allocate_states(limits.max_num_seqs, limits.max_drafts)

    def allocate_kv(self, blocks: int) -> None:
        self._model.allocate_kv(blocks)

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        pass

    def _forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        return self._model.forward(batch)


class Mtp(Stepwise):
    """Its row at position p joins token p with the target's hidden state at p - 1.

    So a block's rows depend on no later token and can be shared, and position 0 has no row. The
    target's hidden states are kept in the blocks too, for rows that it has yet to catch up on.
    """

    def __init__(self, load: LoadContext, target: Decoder, head: Matrix) -> None:
        self.tapped_layers = (target.config.layers,)
        self._backend, self._head, self._embedding = load.backend, head, target.embedding
        self._size, self._rotary = load.config.hidden_size, Rotary(load)
        self._token_norm = RmsNorm(load, "mtp.pre_fc_norm_embedding.weight")
        self._hidden_norm = RmsNorm(load, "mtp.pre_fc_norm_hidden.weight")
        self._join = load.checkpoint.matrix({"mtp.fc.weight": self._size}, 2 * self._size)
        self._attention_norm = RmsNorm(load, "mtp.layers.0.input_layernorm.weight")
        self._attention = Attention(load, "mtp.layers.0.self_attn.", AttentionMask(first=1))
        self._mlp_norm = RmsNorm(load, "mtp.layers.0.post_attention_layernorm.weight")
        self._mlp = make_mlp(load, "mtp.layers.0.")
        self._norm = RmsNorm(load, "mtp.norm.weight")

    def allocate_kv(self, blocks: int) -> None:
        self._attention.allocate_kv(blocks)
        shape = blocks * BLOCK_ROWS + 1, self._size  # the last row takes the padding
        self._states = torch.empty(shape, dtype=torch.float16, device=self._backend.device)

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        self._states[batch.places] = features[0].half()

    def _before(self, spans: Sequence[DraftSpan], tables: BlockTables) -> Tensor:
        places = [
            place_of(tables[span.slot], position - 1)
            for span in spans
            for position in range(span.position, span.position + len(span.tokens))
        ]
        return self._states[self._backend.upload([np.array(places, np.int32)])[0]].float()

    def _forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        assert previous is not None
        backend, metadata = self._backend, batch.metadata
        tokens = self._token_norm(backend.embed(self._embedding, batch.tokens, 1.0))
        hidden = backend.linear(torch.cat([tokens, self._hidden_norm(previous)], 1), self._join)
        self._attention.add_to(
            hidden, self._attention_norm(hidden), self._rotary(metadata), metadata
        )
        hidden = hidden[batch.output_rows]
        self._mlp.add_to(hidden, self._mlp_norm(hidden), batch.outputs)
        return self._norm(hidden)
