"""DFlash and DSpark, which make all their drafts in one pass over the target's hidden states.

Invariant: every row that the target runs becomes context at its own position, where a rejected
draft's is overwritten before it is read. So the context is exactly the committed rows.

Drafts need no fixed order of operations, so plain torch may compute them.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.kernels.interface.noise import gumbel
from paceline.proto.wire_pb2 import Span
from paceline.worker.config.drafters.dflash import DflashSettings, DflashSpec, DsparkSpec
from paceline.worker.layers.attention import Attention
from paceline.worker.layers.batch import Batch, BlockTables
from paceline.worker.layers.forward_pass import Block, ForwardPass, Residual
from paceline.worker.layers.layer import Layer, load_sublayers
from paceline.worker.layers.linear import Embedding, Linear
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.model.decoder import DecoderParts
from paceline.worker.runtime.model_drafter import (
    MOST_CAPTURED_ROWS,
    Drafted,
    DrafterPasses,
    DraftSpan,
    draft_key,
    sample_drafts,
)
from paceline.worker.speculation.drafters.vocabulary import DraftVocabulary

_JUDGE = "confidence_head.proj."
_FILTERS = "attention_conv.", "mlp_conv."  # one for each block of a layer


class _Filtered:
    """Runs a layer's block between two short causal filters over each span, as DFlash2 does."""

    def __init__(
        self, load: LoadContext, settings: DflashSettings, prefix: str, block: Block
    ) -> None:
        size, width = settings.hidden_size, settings.conv_kernel_size
        self._backend, self._block = load.backend, block
        self._width, self._rows = width, settings.block_size
        self._groups = size // settings.conv_group_size
        base = load.checkpoint.vector(f"{prefix}base_kernel", 2, width, size)
        self._base = base.view(2, width, self._groups, -1)
        name = f"{prefix}kernel_projection.weight"
        self._projection = load.linear({name: 2 * width * self._groups}, size)

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        changes = self._projection(x)
        weights = self._base + changes.view(-1, self._rows, 2, self._width, self._groups, 1)
        out = Residual(self._backend, torch.zeros_like(residual.values()))
        self._block.add_to(out, self._apply(x, weights[:, :, 0]), forward)
        residual.values().add_(self._apply(out.values(), weights[:, :, 1]))

    def _apply(self, x: Tensor, weights: Tensor) -> Tensor:
        blocks = x.view(weights[:, :, 0].shape)
        filtered = weights[:, :, 0] * blocks
        for back in range(1, self._width):
            filtered[:, back:] += weights[:, back:, back] * blocks[:, :-back]
        return filtered.view(x.shape)


class Selector:
    """Walks from the anchor, choosing among each row's best by how well they follow (DFlash2)."""

    def __init__(self, load: LoadContext, settings: DflashSettings) -> None:
        self._backend, self._top = load.backend, settings.selector_top_k
        rank, prefix = settings.selector_rank, "candidate_selector."
        self._before, self._after = (
            load.checkpoint.tensors.read(f"{prefix}{name}_codebook", (settings.vocab_size, rank))
            .cpu()
            .clone()
            for name in ("predecessor", "successor")
        )
        name = f"{prefix}hidden_projection.weight"
        self._projection = load.linear({name: rank}, settings.hidden_size)

    def walk(self, spans: Sequence[DraftSpan], hidden: Tensor, logits: Tensor) -> list[list[int]]:
        backend, count = self._backend, len(logits)
        rows, any_token = backend.upload(
            [np.arange(count, dtype=np.int32), np.zeros(count, np.int32)]
        )
        ids, values = backend.logprobs(logits, rows, any_token, self._top)
        results = backend.download([ids, values, self._projection(hidden)]).get()
        ids, values, projected = (torch.from_numpy(each) for each in results)
        drafts = []
        for number, span in enumerate(spans):
            tokens, first = list(span.tokens), number * count // len(spans)
            for row in range(first, first + span.count):
                link = self._before[tokens[-1]].float() * projected[row]
                scores = (values[row, 1:] + self._after[ids[row]].float() @ link).numpy()
                if span.temperature:
                    noise = gumbel(draft_key(span, row - first), ids[row].numpy())
                    scores = scores / span.temperature + noise
                tokens.append(int(ids[row, scores.argmax()]))
            drafts.append(tokens[1:])
        return drafts


class Dflash:
    """Drafts a block of tokens from an anchor and a row of masks."""

    catches_up = False

    def __init__(self, load: LoadContext, spec: DflashSpec, target: DecoderParts) -> None:
        settings, size = spec.settings, spec.model.hidden_size
        self.tapped_layers, self._settings = spec.tapped_layers, settings
        self._backend, self._caches = load.backend, load.caches
        self._vocabulary = DraftVocabulary(load, settings.head_outputs, target)
        self._embedder = self._vocabulary.embedder
        if settings.input_embedding_scale is not None:
            self._embedder = replace(self._embedder, scale=settings.input_embedding_scale)
        self._join = load.linear({"fc.weight": size}, len(self.tapped_layers) * size)
        self._context_norm = load.norm("hidden_norm.weight")
        self._layers: list[Layer] = []
        self._attentions: list[Attention] = []
        for index, described in enumerate(spec.model.layers):
            sublayers = load_sublayers(load, described, prefix := f"layers.{index}.")
            self._attentions += [x.block for x in sublayers if isinstance(x.block, Attention)]
            if settings.conv_kernel_size:
                sublayers = [
                    each._replace(block=_Filtered(load, settings, prefix + name, each.block))
                    for each, name in zip(sublayers, _FILTERS, strict=True)
                ]
            self._layers.append(Layer(sublayers))
        self._norm = load.norm("norm.weight")
        self._selector = Selector(load, settings) if settings.selector_rank else None
        self.passes = DrafterPasses(load, self._forward, block_rows=settings.block_size)

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        joined = self._join(torch.cat(features, 1))
        context, forward = self._backend.rms_norm(joined, self._context_norm), ForwardPass(batch)
        for attention in self._attentions:
            attention.add_context(context, forward)

    def draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[Drafted]:
        # Spans go a few at a time, as each row of a block gets logits, wanted or not.
        step = MOST_CAPTURED_ROWS // self._settings.block_size
        groups = (spans[first : first + step] for first in range(0, len(spans), step))
        return [drafts for group in groups for drafts in self._draft(group, tables)]

    def _forward(self, batch: Batch, carried: Tensor | None) -> Tensor:
        residual, forward = Residual(self._backend, self._embedder(batch)), ForwardPass(batch)
        for layer in self._layers:
            layer.forward(residual, forward)
        return forward.narrow(residual.normed(self._norm))

    def _draft(self, spans: Sequence[DraftSpan], tables: BlockTables) -> list[Drafted]:
        settings = self._settings
        masks, blocks, longer = [settings.mask_token_id] * (settings.block_size - 1), [], {}
        for span in spans:
            tokens = [*span.tokens, *masks]
            spare = self._caches.blocks + self._caches.entry(span.slot) * settings.spare_blocks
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
        logits = self._vocabulary.head(hidden, settings.output_multiplier)
        if cap := settings.final_logit_softcapping:
            logits = (logits / cap).tanh() * cap
        return self._sample(spans, hidden, logits)

    def _sample(self, spans: Sequence[DraftSpan], hidden: Tensor, logits: Tensor) -> list[Drafted]:
        """Samples from a row of logits for each draft of each span."""
        backend, logits = self._backend, self._vocabulary.of_target(logits)
        if self._selector:
            return list(map(Drafted, self._selector.walk(spans, hidden, logits)))
        rows = [(span, index) for span in spans for index in range(self._settings.block_drafts)]
        (samples,) = backend.download([sample_drafts(backend, logits, rows)]).get()
        return list(map(Drafted, samples.reshape(len(spans), -1).tolist()))


class _MarkovHead(NamedTuple):
    """Biases a draft's logits by the token before it."""

    embedding: Embedding
    head: Linear


class _Judge(NamedTuple):
    """The confidence head, whose product with a row is its draft's log-odds."""

    weight: Tensor
    bias: Tensor


class Dspark(Dflash):
    """Samples DFlash's block left to right, so that each draft can follow the one before.

    Its confidence head gives each draft's odds, by which the controller cuts the block.
    """

    def __init__(self, load: LoadContext, spec: DsparkSpec, target: DecoderParts) -> None:
        super().__init__(load, spec, target)
        settings, checkpoint, rank = spec.settings, load.checkpoint, spec.settings.markov_rank
        self._markov, self._judge = None, None
        if rank:
            self._markov = _MarkovHead(
                load.embedding("markov_head.markov_w1.weight", settings.vocab_size, rank),
                load.linear({"markov_head.markov_w2.weight": settings.head_outputs}, rank),
            )
        self._judges_links = bool(rank) and settings.confidence_head_with_markov
        if settings.enable_confidence_head or checkpoint.has(f"{_JUDGE}weight"):
            inputs = settings.hidden_size + (rank if self._judges_links else 0)
            self._judge = _Judge(
                checkpoint.vector(f"{_JUDGE}weight", 1, inputs),
                checkpoint.vector(f"{_JUDGE}bias", 1),
            )

    def _sample(self, spans: Sequence[DraftSpan], hidden: Tensor, logits: Tensor) -> list[Drafted]:
        backend, samples, odds = self._backend, list[Tensor](), list[Tensor]()
        hidden, logits = (torch.unflatten(each, 0, (len(spans), -1)) for each in (hidden, logits))
        (previous,) = backend.upload([np.array([span.tokens[-1] for span in spans], np.int32)])
        for index in range(min(max(span.count for span in spans), logits.shape[1])):
            scores, evidence = logits[:, index].contiguous(), hidden[:, index]
            if self._markov:
                link = self._markov.embedding(previous)
                scores = scores + self._markov.head(link)
                evidence = torch.cat([evidence, link], 1) if self._judges_links else evidence
            if self._judge:
                odds.append((evidence * self._judge.weight).sum(1) + self._judge.bias)
            rows = [(span, index) for span in spans]
            samples.append(sample_drafts(backend, self._vocabulary.of_target(scores), rows))
            previous = samples[-1].clamp_min(0)  # A failed sample is -1.
        made = backend.download([torch.stack(each, 1) for each in (samples, odds) if each]).get()
        return [Drafted(*each) for each in zip(*(table.tolist() for table in made), strict=True)]
