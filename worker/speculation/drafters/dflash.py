"""DFlash: a whole block of drafts from one pass, conditioned on the target's hidden states.

Invariant: every row that the target runs becomes context at its own position, where a rejected
draft's is overwritten before it is read. So the context is exactly the committed rows.
"""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.wire_pb2 import DraftSpan, Span
from paceline.worker.model.attention import Attention
from paceline.worker.model.batch import Batch, BlockTables
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.forward_pass import ForwardPass
from paceline.worker.model.layer import Layer
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.norm import load_norm
from paceline.worker.model.residual import Residual
from paceline.worker.runtime.drafter_passes import MOST_CAPTURED_ROWS, DrafterPasses
from paceline.worker.runtime.model_drafter import Drafted, sample_drafts
from paceline.worker.spec.drafters.dflash import DflashSpec
from paceline.worker.speculation.drafters.dflash2 import BlockFilter, Selector
from paceline.worker.speculation.drafters.vocabulary import DraftVocabulary


class Dflash:
    catches_up = False

    def __init__(self, load: LoadContext, spec: DflashSpec, target: Decoder) -> None:
        settings, size = spec.settings, spec.model.hidden_size
        self.tapped_layers, self._settings = spec.tapped_layers, settings
        self._backend, self._caches = load.backend, load.caches
        self._vocabulary = DraftVocabulary(load, settings.head_outputs, target)
        stated = settings.input_embedding_scale
        self._embedding_scale = self._vocabulary.embedding_scale if stated is None else stated
        self._join = load.checkpoint.matrix({"fc.weight": size}, len(self.tapped_layers) * size)
        self._context_norm = load_norm(load, "hidden_norm.weight")
        self._layers: list[Layer] = []
        self._attentions: list[Attention] = []
        for index, described in enumerate(spec.model.layers):
            layer = Layer(load, described, prefix := f"layers.{index}.")
            assert isinstance(layer.mixer, Attention)
            self._layers.append(layer)
            self._attentions.append(layer.mixer)
            if settings.conv_kernel_size:
                layer.mixer = BlockFilter(load, settings, f"{prefix}attention_conv.", layer.mixer)
                layer.mlp = BlockFilter(load, settings, f"{prefix}mlp_conv.", layer.mlp)
        self._norm = load_norm(load, "norm.weight")
        self._selector = Selector(load, settings) if settings.selector_rank else None
        self.passes = DrafterPasses(load.backend, self._forward, block_rows=settings.block_size)

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        joined = self._backend.linear(torch.cat(features, 1), self._join)
        context, forward = self._backend.rms_norm(joined, self._context_norm), ForwardPass(batch)
        for attention in self._attentions:
            attention.add_context(context, forward)

    def draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[Drafted]:
        # A few at a time, as every row of a block gets logits however few drafts are wanted.
        step = MOST_CAPTURED_ROWS // self._settings.block_size
        groups = (spans[first : first + step] for first in range(0, len(spans), step))
        return [drafts for group in groups for drafts in self._draft(group, tables)]

    def _forward(self, batch: Batch, carried: Tensor | None) -> Tensor:
        backend = self._backend
        rows = backend.embed(self._vocabulary.embedding, batch.tokens, self._embedding_scale)
        residual, forward = Residual(backend, rows), ForwardPass(batch)
        for layer in self._layers:
            layer.forward(residual, forward)
        return forward.narrow(residual.normed(self._norm))

    def _draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[Drafted]:
        backend, settings = self._backend, self._settings
        masks, blocks, longer = [settings.mask_token_id] * (settings.block_size - 1), [], {}
        for span in spans:
            tokens, spare = (
                [*span.tokens, *masks],
                self._caches.blocks + span.slot * settings.spare_blocks,
            )
            # A table may still list blocks past the verify's rows, which the router has taken back.
            own = tables[span.slot][: (span.position + span.count) // BLOCK_ROWS + 1]
            longer[span.slot] = own + array("i", range(spare, spare + settings.spare_blocks))
            blocks.append(
                Span(
                    slot=span.slot,
                    position=span.position,
                    tokens=tokens,
                    output_rows=settings.block_drafts,
                )
            )
        hidden = self.passes.run(blocks, longer)
        logits = backend.linear(hidden, self._vocabulary.head, settings.output_multiplier)
        if cap := settings.final_logit_softcapping:
            logits = (logits / cap).tanh() * cap
        return self._pick(spans, hidden, logits)

    def _pick(self, spans: Sequence[DraftSpan], hidden: Tensor, logits: Tensor) -> list[Drafted]:
        """From a row for each draft of each span."""
        backend, logits = self._backend, self._vocabulary.of_target(logits)
        if self._selector:
            return list(map(Drafted, self._selector.walk(spans, hidden, logits)))
        rows = [(span, index) for span in spans for index in range(self._settings.block_drafts)]
        (picks,) = backend.download([sample_drafts(backend, logits, rows)]).get()
        return list(map(Drafted, picks.reshape(len(spans), -1).tolist()))
