"""The feed-forward half of a layer: one gated MLP, or experts spread over the ranks."""

from torch import Tensor

from paceline.worker.model.forward_pass import ForwardPass
from paceline.worker.model.load_context import LoadContext
from paceline.worker.model.residual import Residual
from paceline.worker.spec.layers import DenseSpec, ExpertsSpec


class Dense:
    def __init__(self, load: LoadContext, spec: DenseSpec, layer: str) -> None:
        hidden, inner, checkpoint = load.model.hidden_size, spec.inner_size, load.checkpoint
        self._backend, self._scale = load.backend, load.model.residual_scale
        gate, up, down = (f"{layer}{spec.prefix}{x}_proj.weight" for x in ("gate", "up", "down"))
        self._gate_up = checkpoint.matrix({gate: inner, up: inner}, hidden, gated=True)
        self._down = checkpoint.matrix({down: hidden}, inner)
        self._gate = None
        if spec.output_gate:
            self._gate = checkpoint.unrounded(layer + spec.output_gate, 1, hidden)

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        inner = self._backend.linear(x, self._gate_up)
        if self._gate:
            self._backend.gate(inner, self._backend.linear(x, self._gate))
        residual.add(self._backend.add_linear, inner, self._down, self._scale)


class Experts:
    def __init__(self, load: LoadContext, spec: ExpertsSpec, layer: str) -> None:
        hidden, inner, checkpoint = load.model.hidden_size, spec.inner_size, load.checkpoint
        self._backend, self._dispatcher = load.backend, load.dispatcher
        self._scale, self._routing = load.model.residual_scale, spec.routing
        count = spec.experts
        own = self._own = load.dispatcher.placement.own(count)
        name = checkpoint.first_of([layer + name for name in spec.routing.names])
        self._scorer = checkpoint.unrounded(name, count, hidden)
        gate_up, down = (layer + name for name in spec.stacked)
        separate = [layer + name for name in spec.separate]
        if checkpoint.first_of([gate_up, separate[0].format(0)]) == gate_up:
            self._gate_up = checkpoint.share(gate_up, (count, 2 * inner, hidden), own, gated=True)
            self._down = checkpoint.share(down, (count, hidden, inner), own)
        else:
            self._gate_up = checkpoint.stack(separate[:2], (count, inner, hidden), own)
            self._down = checkpoint.stack(separate[2:], (count, hidden, inner), own)
        self._shared = Dense(load, spec.shared, layer) if spec.shared else None

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        backend, spec, shared = self._backend, self._routing, forward.rows
        rows = self._dispatcher.dispatch(x, shared.counts)
        # Routing is row-invariant, so every rank repeats it and it need not be sent.
        routing = backend.route(rows, self._scorer, spec.top_k, shared.padding, spec.renormalise)
        matrices = self._gate_up, self._down
        if self._dispatcher.exchanges:
            sums = backend.experts(rows, routing, self._own.start, *matrices)
            sums = self._dispatcher.combine(sums, shared.counts)
            residual.add(backend.add_expert_sums, sums, self._scale)
        else:
            residual.add(backend.add_experts, rows, routing, *matrices, self._scale)
        if self._shared:
            self._shared.add_to(residual, x, forward)
        forward.expert_choices.append(routing.experts)
