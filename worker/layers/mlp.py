"""The blocks that treat each row alone: one gated MLP, or a mixture of experts."""

from dataclasses import replace

from torch import Tensor

from paceline.kernels.interface.backend import Norm
from paceline.worker.config.layers import DenseSpec, ExpertsSpec, ParallelExpertsSpec
from paceline.worker.layers.experts import ExpertNorms
from paceline.worker.layers.forward_pass import ForwardPass, Residual, normed_result
from paceline.worker.layers.load_context import LoadContext


class Dense:
    """One gated MLP."""

    def __init__(self, load: LoadContext, spec: DenseSpec, layer: str) -> None:
        hidden, inner = load.model.hidden_size, spec.inner_size
        self._backend, self._scale = load.backend, load.model.residual_scale
        gate, up, down = (f"{layer}{spec.prefix}{x}_proj.weight" for x in ("gate", "up", "down"))
        columns = load.columns(inner)
        own = {
            name: load.checkpoint.read(name, (inner, hidden), columns.own) for name in (gate, up)
        }
        self._gate_up = load.linear_of(own, spec.gate)
        self._down = load.projection(down, columns.shares)
        self._output_gate = (
            load.unrounded_linear(layer + spec.output_gate, 1, hidden) if spec.output_gate else None
        )

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        inner = self._gate_up(x)
        if self._output_gate:
            self._backend.gate(inner, self._output_gate(x))
        self._down.add_to(residual, inner, self._scale)


class Experts:
    """Routed experts, and then any shared one."""

    def __init__(
        self, load: LoadContext, spec: ExpertsSpec, layer: str, norms: ExpertNorms | None = None
    ) -> None:
        self._routed, self._scale = load.experts(spec, layer, norms), load.model.residual_scale
        self._shared = Dense(load, spec.shared, layer) if spec.shared else None

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        forward.note_choices(self._routed.add_to(residual, x, forward.rows, self._scale))
        if self._shared:
            self._shared.add_to(residual, x, forward)


class ParallelExperts:
    """Gemma 4's dense MLP beside its experts. It norms each one's result, and then their sum.

    Torch only adds here, element by element, which rounds the same way everywhere.
    """

    def __init__(self, load: LoadContext, spec: ParallelExpertsSpec, layer: str) -> None:
        def norm(name: str) -> Norm:
            return load.norm(f"{layer}{name}.weight")

        assert spec.shared
        self._backend, self._dense = load.backend, Dense(load, spec.shared, layer)
        router = load.norm(f"{layer}router.scale")
        router = replace(router, weight=router.weight * load.model.hidden_size**-0.5)
        norms = ExpertNorms(router, norm("pre_feedforward_layernorm_2"))
        self._experts = Experts(load, replace(spec, shared=None), layer, norms)
        self._after_dense = norm("post_feedforward_layernorm_1")
        self._after_experts = norm("post_feedforward_layernorm_2")
        self._after_both = norm("post_feedforward_layernorm")

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        backend = self._backend
        both = normed_result(backend, self._dense, x, forward, self._after_dense)
        unnormed = residual.values()  # The router and the experts take their own norms of it.
        both.add_(normed_result(backend, self._experts, unnormed, forward, self._after_experts))
        unnormed.add_(backend.rms_norm(both, self._after_both))
