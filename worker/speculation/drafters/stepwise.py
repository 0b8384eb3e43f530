"""Drafters that make one token a pass: a smaller model, the target's MTP head, or EAGLE-3.

They do no work while a sequence drafts nothing. A span brings them up to date first, and the rows
of their own drafts are overwritten by the next one.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.wire_pb2 import DraftSpan, Span
from paceline.worker.model.batch import Batch, BlockTables, kv_row
from paceline.worker.model.caches import HiddenPool
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.forward_pass import ForwardPass
from paceline.worker.model.layer import Layer
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.norm import load_norm
from paceline.worker.model.residual import Residual
from paceline.worker.runtime.drafter_passes import DrafterPasses
from paceline.worker.runtime.model_drafter import Drafted, sample_drafts
from paceline.worker.spec.drafters.draft_model import DraftModelSpec
from paceline.worker.spec.drafters.mtp import MtpSpec


class Stepwise:
    """Each pass carries the hidden states that led to its rows."""

    passes: DrafterPasses
    catches_up = True
    _backend: Backend

    def _logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def _before(self, spans: Sequence[DraftSpan], tables: BlockTables) -> Tensor | None:
        return None

    def draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[Drafted]:
        backend, picks = self._backend, []
        # The longest first, so that the spans still drafting are always the leading rows.
        ordered = sorted(spans, key=lambda span: -span.count)
        rows = [
            Span(slot=s.slot, position=s.position, tokens=s.tokens, output_rows=min(s.count, 1))
            for s in ordered
        ]
        hidden = self.passes.run(rows, tables, self._before(ordered, tables))
        for index in range(ordered[0].count):
            live = [(span, index) for span in ordered[: len(hidden)]]
            picks.append(sample_drafts(backend, self._logits(hidden), live))
            rows = [
                Span(slot=s.slot, position=s.position + len(s.tokens) + index, output_rows=1)
                for s in ordered
                if s.count > index + 1
            ]
            if rows:
                latest = index, picks[-1][: len(rows)]
                hidden = self.passes.run(rows, tables, hidden[: len(rows)], latest)
        passes = backend.download(picks).get()
        drafts = {
            s.slot: [int(each[i]) for each in passes[: s.count]] for i, s in enumerate(ordered)
        }
        return [Drafted(drafts[span.slot]) for span in spans]


class DraftModel(Stepwise):
    """A whole model of its own."""

    tapped_layers: tuple[int, ...] = ()

    def __init__(self, load: LoadContext, spec: DraftModelSpec, target: Decoder) -> None:
        model, self._backend = Decoder(load), load.backend
        self._head, self._model = model.whole_head(), model
        self.passes = DrafterPasses(load.backend, lambda batch, _: model.forward(batch))

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        pass

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._model.project(hidden, self._head)


class OnHiddenStates(Stepwise):
    """Its row at position p joins token p with the target's hidden state at p - 1.

    So a block's rows depend on no later token and can be shared, and position 0 has no row. The
    target's hidden states are kept in the blocks too, for rows that it has yet to catch up on.
    """

    _pool: HiddenPool

    def _keep(self, batch: Batch, states: Tensor) -> None:
        self._pool.states[batch.kv_rows] = states.half()

    def _before(self, spans: Sequence[DraftSpan], tables: BlockTables) -> Tensor:
        rows = [
            kv_row(tables[span.slot], position - 1)
            for span in spans
            for position in range(span.position, span.position + len(span.tokens))
        ]
        return self._pool.states[self._backend.upload([np.array(rows, np.int32)])[0]]


class Mtp(OnHiddenStates):
    def __init__(self, load: LoadContext, spec: MtpSpec, target: Decoder) -> None:
        self.tapped_layers, size = (len(target.spec.layers),), spec.model.hidden_size
        self._backend, self._embedding = load.backend, target.embedding
        self._head, self._pool = target.whole_head(), load.caches.hidden(spec.hidden_states)
        names = spec.model.mtp
        assert names
        self._token_norm = load_norm(load, names.weight(names.token_norm))
        self._hidden_norm = load_norm(load, names.weight(names.hidden_norm))
        self._join = load.checkpoint.matrix({names.weight(names.join): size}, 2 * size)
        self._layer = Layer(load, spec.model.layers[0], names.prefix + names.layer_prefix)
        self._norm = load_norm(load, names.weight(names.norm))
        self.passes = DrafterPasses(load.backend, self._forward, carried_size=size)

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        self._keep(batch, features[0])

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._backend.linear(hidden, self._head)

    def _forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        assert previous is not None
        backend = self._backend
        tokens = backend.embed(self._embedding, batch.tokens, 1.0)
        halves = [
            backend.rms_norm(tokens, self._token_norm),
            backend.rms_norm(previous, self._hidden_norm),
        ]
        residual = Residual(backend, backend.linear(torch.cat(halves, 1), self._join))
        self._layer.forward(residual, ForwardPass(batch), last=True)
        return residual.normed(self._norm)
