from collections.abc import Callable
from typing import Any

from torch import Tensor

from paceline.worker.model.attention import Attention
from paceline.worker.model.forward_pass import ForwardPass, Half
from paceline.worker.model.latent import LatentAttention
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.mlp import Dense, Experts
from paceline.worker.model.norm import load_norm
from paceline.worker.model.recurrent import GatedDelta
from paceline.worker.model.residual import Residual
from paceline.worker.spec.layers import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentSpec,
    LayerSpec,
)

_HALVES: dict[type, Callable[[LoadContext, Any, str], Half]] = {
    AttentionSpec: Attention,
    GatedDeltaSpec: GatedDelta,
    LatentSpec: LatentAttention,
    DenseSpec: Dense,
    ExpertsSpec: Experts,
}


class Layer:
    """One pre-norm layer, of a model or of a drafter."""

    def __init__(self, load: LoadContext, spec: LayerSpec, prefix: str) -> None:
        self.mixer_norm = load_norm(load, f"{prefix}input_layernorm.weight")
        self.mixer = _HALVES[type(spec.mixer)](load, spec.mixer, prefix)
        self._mlp_norm = load_norm(load, f"{prefix}post_attention_layernorm.weight")
        self.mlp = _HALVES[type(spec.mlp)](load, spec.mlp, prefix)

    def forward(self, residual: Residual, forward: ForwardPass, *, last: bool = False) -> None:
        """Of a `last` layer, only the rows that need logits reach the MLP."""
        self.forward_from(residual.normed(self.mixer_norm), residual, forward, last=last)

    def forward_from(
        self, x: Tensor, residual: Residual, forward: ForwardPass, *, last: bool
    ) -> None:
        """With `x` as the mixer's input."""
        self.mixer.add_to(residual, x, forward)
        if last and forward.can_narrow:
            residual.select(forward.narrow)
        self.mlp.add_to(residual, residual.normed(self._mlp_norm), forward)
