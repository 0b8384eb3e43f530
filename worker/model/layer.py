from collections.abc import Callable
from typing import Any

from torch import Tensor

from paceline.worker.model.attention import Attention
from paceline.worker.model.forward_pass import ForwardPass, Half
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.mlp import Dense, Experts
from paceline.worker.model.norm import RmsNorm
from paceline.worker.model.recurrent import GatedDelta
from paceline.worker.spec.layers import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LayerSpec,
)

_HALVES: dict[type, Callable[[LoadContext, Any, str], Half]] = {
    AttentionSpec: Attention,
    GatedDeltaSpec: GatedDelta,
    DenseSpec: Dense,
    ExpertsSpec: Experts,
}


class Layer:
    """One pre-norm layer, of a model or of a drafter."""

    def __init__(self, load: LoadContext, spec: LayerSpec, prefix: str) -> None:
        self._mixer_norm = RmsNorm(load, f"{prefix}input_layernorm.weight")
        self.mixer = _HALVES[type(spec.mixer)](load, spec.mixer, prefix)
        self._mlp_norm = RmsNorm(load, f"{prefix}post_attention_layernorm.weight")
        self.mlp = _HALVES[type(spec.mlp)](load, spec.mlp, prefix)

    def forward(self, hidden: Tensor, forward: ForwardPass, *, last: bool = False) -> Tensor:
        """Overwrites `hidden`. Of a `last` layer, only the rows that need logits reach the MLP."""
        self.mixer.add_to(hidden, self._mixer_norm(hidden), forward)
        if last:
            hidden = forward.narrow(hidden)
        self.mlp.add_to(hidden, self._mlp_norm(hidden), forward)
        return hidden
