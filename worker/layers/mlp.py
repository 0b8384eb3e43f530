"""The feed-forward half of a layer: one gated MLP, or experts spread over the ranks.

Loads a layer's router, and a rank's own experts in whichever way they are stored.
"""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Matrix, Router
from paceline.kernels.interface.formats import FP32
from paceline.kernels.interface.weights import Weights
from paceline.worker.config.layers import DenseSpec, ExpertsSpec
from paceline.worker.layers.forward_pass import ForwardPass, Residual
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.weights.checkpoint import Checkpoint


def load_router(load: LoadContext, spec: ExpertsSpec, layer: str) -> Router:
    checkpoint, rule, count = load.checkpoint, spec.routing, spec.experts

    def vector(name: str) -> Tensor | None:
        return checkpoint.vector(layer + name, count) if name else None

    name = checkpoint.first_of([layer + name for name in rule.names])
    weights = checkpoint.read(name, (count, load.model.hidden_size))
    bias = checkpoint.bias(layer + rule.bias, count) if rule.bias else None
    if weights.format == FP32:  # as two bf16 terms, since rounding it would change choices
        high = weights.values.bfloat16()
        weights = Weights.of_floats(torch.cat([high, (weights.values - high).bfloat16()]))
        bias = None if bias is None else torch.cat([bias, torch.zeros_like(bias)])
    scales = vector(rule.expert_scales)
    if rule.scale != 1:
        scales = torch.full((count,), rule.scale, device=load.backend.device)
    choosing = vector(rule.choice_bias), rule.groups, rule.kept_groups
    scorer = checkpoint.unrounded(weights, bias)
    return Router(scorer, count, rule.top_k, rule.renormalise, *choosing, scales)


def load_stacks(
    load: LoadContext, spec: ExpertsSpec, layer: str, own: range
) -> tuple[Matrix, Matrix]:
    """The gates and ups, and then the downs."""
    checkpoint, count, inner, hidden = (
        load.checkpoint,
        spec.experts,
        spec.inner_size,
        load.model.hidden_size,
    )
    gate_up, down = (layer + name for name in spec.stacked)
    wide, narrow = (count, 2 * inner, hidden), (count, hidden, inner)
    if spec.alternating:
        order = torch.arange(2 * inner).view(-1, 2).T.flatten()
        weights, bias = _with_bias(checkpoint, gate_up, wide, own)
        first = checkpoint.pack(weights.select(lambda x: x[:, order]), spec.gate, bias[:, order])
        weights, bias = _with_bias(checkpoint, down, narrow, own)
        return first, checkpoint.pack(weights, bias=bias)
    separate = [layer + name for name in spec.separate]
    if checkpoint.first_of([gate_up, separate[0].format(0)]) == gate_up:
        return checkpoint.share(gate_up, wide, own, spec.gate), checkpoint.share(down, narrow, own)
    first = checkpoint.stack(separate[:2], (count, inner, hidden), own, spec.gate)
    return first, checkpoint.stack(separate[2:], narrow, own)


def _with_bias(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int, int], own: range
) -> tuple[Weights, Tensor]:
    count, outputs, inputs = shape
    bias = checkpoint.tensors.read(f"{name}_bias", (count, outputs))[own.start : own.stop].float()
    if name not in checkpoint.tensors:
        return checkpoint.read(name, shape, own), bias
    stored = checkpoint.tensors.read(name, (count, inputs, outputs))[own.start : own.stop]
    return Weights.of_floats(stored.mT.contiguous()), bias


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
