"""A layer of a model or of a drafter.

Gemma 4's layer, in which every part has a norm after it as well as before.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Norm
from paceline.worker.config.layers import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentSpec,
    LayerSpec,
)
from paceline.worker.layers.attention import Attention
from paceline.worker.layers.forward_pass import Block, ForwardPass, Residual
from paceline.worker.layers.latent import LatentAttention
from paceline.worker.layers.load_context import LoadContext, load_norm
from paceline.worker.layers.mlp import Dense, Experts
from paceline.worker.layers.recurrent import GatedDelta

_BLOCKS: dict[type, Callable[[LoadContext, Any, str], Block]] = {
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
        self.mixer = _BLOCKS[type(spec.mixer)](load, spec.mixer, prefix)
        self._mlp_norm = load_norm(load, f"{prefix}post_attention_layernorm.weight")
        self.mlp = _BLOCKS[type(spec.mlp)](load, spec.mlp, prefix)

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


class _NormingExperts(Experts):
    """The router and the experts read different norms, so rows travel before either is taken."""

    def __init__(self, load: LoadContext, spec: ExpertsSpec, layer: str) -> None:
        super().__init__(load, spec, layer)
        router = load_norm(load, f"{layer}router.scale")
        self._router_norm = replace(router, weight=router.weight * load.model.hidden_size**-0.5)
        self._norm = load_norm(load, f"{layer}pre_feedforward_layernorm_2.weight")

    def _inputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        backend = self._backend
        return backend.rms_norm(rows, self._router_norm), backend.rms_norm(rows, self._norm)


class SandwichLayer:
    """Torch only adds and scales here, element by element, which rounds one way everywhere."""

    def __init__(self, load: LoadContext, spec: LayerSpec, prefix: str) -> None:
        assert isinstance(spec.mixer, AttentionSpec)
        assert isinstance(spec.mlp, ExpertsSpec)
        assert spec.mlp.shared

        def norm(name: str) -> Norm:
            return load_norm(load, f"{prefix}{name}.weight")

        self._backend, self._mixer = load.backend, Attention(load, spec.mixer, prefix)
        self._dense = Dense(load, spec.mlp.shared, prefix)
        self._experts = _NormingExperts(load, replace(spec.mlp, shared=None), prefix)
        self._before_mixer = norm("input_layernorm")
        self._after_mixer = norm("post_attention_layernorm")
        self._before_dense = norm("pre_feedforward_layernorm")
        self._after_dense = norm("post_feedforward_layernorm_1")
        self._after_experts = norm("post_feedforward_layernorm_2")
        self._after_both = norm("post_feedforward_layernorm")
        self._scalar = load.checkpoint.vector(f"{prefix}layer_scalar", 1)

    def forward(self, residual: Residual, forward: ForwardPass, *, last: bool = False) -> None:
        def result(half: Block, x: Tensor, then: Norm) -> Tensor:
            alone = Residual(self._backend, torch.zeros_like(x, dtype=torch.float32))
            half.add_to(alone, x, forward)
            return alone.normed(then)

        mixed = result(self._mixer, residual.normed(self._before_mixer), self._after_mixer)
        residual.values().add_(mixed)
        if last and forward.can_narrow:
            residual.select(forward.narrow)
        both = result(self._dense, residual.normed(self._before_dense), self._after_dense)
        both.add_(result(self._experts, residual.values(), self._after_experts))
        residual.values().add_(self._backend.rms_norm(both, self._after_both)).mul_(self._scalar)
