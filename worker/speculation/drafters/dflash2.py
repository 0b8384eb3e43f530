"""What DFlash2 adds. Drafts need no fixed order of operations, so these are plain torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.noise import gumbel
from paceline.proto.wire_pb2 import DraftSpan
from paceline.worker.model.forward_pass import ForwardPass, Half
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.residual import Residual
from paceline.worker.runtime.model_drafter import draft_key
from paceline.worker.spec.drafters.dflash import DflashSettings


class BlockFilter:
    """Half a layer, between two short causal filters over a block's rows."""

    def __init__(
        self, load: LoadContext, settings: DflashSettings, prefix: str, half: Half
    ) -> None:
        size, width = settings.hidden_size, settings.conv_kernel_size
        self._backend, self._half = load.backend, half
        self._width, self._rows = width, settings.block_size
        self._groups = size // settings.conv_group_size
        base = load.checkpoint.vector(f"{prefix}base_kernel", 2, width, size)
        self._base = base.view(2, width, self._groups, -1)
        name = f"{prefix}kernel_projection.weight"
        self._projection = load.checkpoint.matrix({name: 2 * width * self._groups}, size)

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        changes = self._backend.linear(x, self._projection)
        weights = self._base + changes.view(-1, self._rows, 2, self._width, self._groups, 1)
        out = Residual(self._backend, torch.zeros_like(residual.values()))
        self._half.add_to(out, self._apply(x, weights[:, :, 0]), forward)
        residual.values().add_(self._apply(out.values(), weights[:, :, 1]))

    def _apply(self, x: Tensor, weights: Tensor) -> Tensor:
        blocks = x.view(weights[:, :, 0].shape)
        filtered = weights[:, :, 0] * blocks
        for back in range(1, self._width):
            filtered[:, back:] += weights[:, back:, back] * blocks[:, :-back]
        return filtered.view(x.shape)


class Selector:
    """Walks a block from its anchor, choosing among each row's best by how well they follow."""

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
        self._projection = load.checkpoint.matrix({name: rank}, settings.hidden_size)

    def walk(self, spans: Sequence[DraftSpan], hidden: Tensor, logits: Tensor) -> list[list[int]]:
        backend, count = self._backend, len(logits)
        rows, any_token = backend.upload(
            [np.arange(count, dtype=np.int32), np.zeros(count, np.int32)]
        )
        ids, values = backend.logprobs(logits, rows, any_token, self._top)
        results = backend.download([ids, values, backend.linear(hidden, self._projection)]).get()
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
