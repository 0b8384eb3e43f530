"""Gemma 4's layer, in which every part has a norm after it as well as before."""

from dataclasses import replace

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Norm
from paceline.worker.model.attention import Attention
from paceline.worker.model.forward_pass import ForwardPass, Half
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.mlp import Dense, Experts
from paceline.worker.model.norm import load_norm
from paceline.worker.model.residual import Residual
from paceline.worker.spec.layers import AttentionSpec, ExpertsSpec, LayerSpec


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
        def result(half: Half, x: Tensor, then: Norm) -> Tensor:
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
