"""DFlash: a whole block of drafts from one pass, conditioned on the target's hidden states.

Invariant: every row that the target runs becomes context at its own position, where a rejected
draft's is overwritten before it is read. So the context is exactly the committed rows.
"""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMask, AttentionMetadata, Matrix
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.wire_pb2 import DraftSpan, Span
from paceline.worker.model.attention import Attention, Rotary
from paceline.worker.model.batch import Batch, BlockTables, SharedRows, local_batch
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.mlp import make_mlp
from paceline.worker.model.norm import RmsNorm
from paceline.worker.runtime.model_drafter import sample_drafts
from paceline.worker.spec.drafters import DflashSettings
from paceline.worker.speculation.drafters.dflash2 import BlockFilter, Selector


class _Layer:
    def __init__(self, load: LoadContext, settings: DflashSettings, index: int) -> None:
        prefix = f"layers.{index}."
        slides = bool(settings.layer_types and settings.layer_types[index] == "sliding_attention")
        causal = slides if settings.is_causal is None else settings.is_causal
        mask = AttentionMask(window=(settings.window or 0) * slides, whole_span=not causal)
        self.attention = Attention(load, f"{prefix}self_attn.", mask, takes_context=True)
        self._attention_norm = RmsNorm(load, f"{prefix}input_layernorm.weight")
        self._mlp = make_mlp(load, prefix)
        self._mlp_norm = RmsNorm(load, f"{prefix}post_attention_layernorm.weight")
        self._filters = [
            BlockFilter(load, settings, f"{prefix}{name}_conv.") for name in ("attention", "mlp")
        ]

    def add_to(
        self, hidden: Tensor, rotation: Tensor, metadata: AttentionMetadata, rows: SharedRows
    ) -> None:
        with self._filters[0].around(hidden, self._attention_norm(hidden)) as (out, x):
            self.attention.add_to(out, x, rotation, metadata)
        with self._filters[1].around(hidden, self._mlp_norm(hidden)) as (out, x):
            self._mlp.add_to(out, x, rows)


class Dflash:
    def __init__(
        self, load: LoadContext, settings: DflashSettings, target: Decoder, head: Matrix, slots: int
    ) -> None:
        self.tapped_layers, size = settings.target_layer_ids, settings.hidden_size
        self._backend, self._settings, self._slots = load.backend, settings, slots
        self._embedding, self._head, self._rotary = target.embedding, head, Rotary(load)
        self._join = load.checkpoint.matrix({"fc.weight": size}, len(self.tapped_layers) * size)
        self._context_norm = RmsNorm(load, "hidden_norm.weight")
        self._layers = [_Layer(load, settings, index) for index in range(load.config.layers)]
        self._norm = RmsNorm(load, "norm.weight")
        self._selector = Selector(load, settings) if settings.selector_rank else None
        self._spare = -(-settings.block_size // BLOCK_ROWS)

    def allocate_kv(self, blocks: int) -> None:
        """A block may reach past a sequence's own blocks, so each slot has some spare ones."""
        self._first_spare = blocks
        for layer in self._layers:
            layer.attention.allocate_kv(blocks + self._slots * self._spare)

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        context = self._context_norm(self._backend.linear(torch.cat(features, 1), self._join))
        rotation = self._rotary(batch.metadata)
        for layer in self._layers:
            layer.attention.add_context(context, rotation, batch.metadata)

    def draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[list[int]]:
        backend, settings = self._backend, self._settings
        masks, blocks, longer = [settings.mask_token_id] * (settings.block_size - 1), [], {}
        for span in spans:
            tokens, spare = [*span.tokens, *masks], self._first_spare + span.slot * self._spare
            # A table may still list blocks past the verify's rows, which the router has taken back.
            own = tables[span.slot][: (span.position + span.count) // BLOCK_ROWS + 1]
            longer[span.slot] = own + array("i", range(spare, spare + self._spare))
            blocks.append(
                Span(slot=span.slot, position=span.position, tokens=tokens, output_rows=len(masks))
            )
        batch = local_batch(backend, blocks, longer)
        hidden = backend.embed(self._embedding, batch.tokens, settings.input_embedding_scale)
        rotation = self._rotary(batch.metadata)
        for layer in self._layers:
            layer.add_to(hidden, rotation, batch.metadata, batch.rows)
        hidden = self._norm(hidden[batch.output_rows])
        logits = backend.linear(hidden, self._head, settings.output_multiplier)
        if cap := settings.final_logit_softcapping:
            logits = (logits / cap).tanh() * cap
        if self._selector:
            return self._selector.walk(spans, hidden, logits)
        rows = [(span, index) for span in spans for index in range(len(masks))]
        (picks,) = backend.download([sample_drafts(backend, logits, rows)]).get()
        return list(picks.reshape(len(spans), -1).tolist())
