"""The feed-forward half of a layer: one gated MLP, or experts spread over the ranks."""

from torch import Tensor

from paceline.worker.model.expert_weights import load_router, load_stacks
from paceline.worker.model.forward_pass import ForwardPass
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.residual import Residual
from paceline.worker.spec.layers import DenseSpec, ExpertsSpec


class Dense:
    def __init__(self, load: LoadContext, spec: DenseSpec, layer: str) -> None:
        hidden, inner, checkpoint = load.model.hidden_size, spec.inner_size, load.checkpoint
        self._backend, self._scale = load.backend, load.model.residual_scale
        gate, up, down = (f"{layer}{spec.prefix}{x}_proj.weight" for x in ("gate", "up", "down"))
        self._gate_up = checkpoint.matrix({gate: inner, up: inner}, hidden, spec.gate)
        self._down = checkpoint.matrix({down: hidden}, inner)
        self._gate = None
        if spec.output_gate:
            self._gate = checkpoint.unrounded(
                checkpoint.read(layer + spec.output_gate, (1, hidden))
            )

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        inner = self._backend.linear(x, self._gate_up)
        if self._gate:
            self._backend.gate(inner, self._backend.linear(x, self._gate))
        residual.add(self._backend.add_linear, inner, self._down, self._scale)


class Experts:
    def __init__(self, load: LoadContext, spec: ExpertsSpec, layer: str) -> None:
        self._backend, self._dispatcher = load.backend, load.dispatcher
        self._scale, self._own = (
            load.model.residual_scale,
            load.dispatcher.placement.own(spec.experts),
        )
        self._router = load_router(load, spec, layer)
        self._stacks = load_stacks(load, spec, layer, self._own)
        self._shared = Dense(load, spec.shared, layer) if spec.shared else None

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        backend, shared = self._backend, forward.rows
        scored, rows = self._inputs(self._dispatcher.dispatch(x, shared.counts))
        # Routing is row-invariant, so every rank repeats it and it need not be sent.
        routing = backend.route(scored, self._router, shared.padding)
        if self._dispatcher.exchanges:
            sums = backend.experts(rows, routing, self._own.start, *self._stacks)
            sums = self._dispatcher.combine(sums, shared.counts)
            residual.add(backend.add_expert_sums, sums, self._scale)
        else:
            residual.add(backend.add_experts, rows, routing, *self._stacks, self._scale)
        if self._shared:
            self._shared.add_to(residual, x, forward)
        forward.expert_choices.append(routing.experts)

    def _inputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The router's, and the experts'."""
        return rows, rows
