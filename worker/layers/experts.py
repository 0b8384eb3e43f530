"""A layer's routed experts: their router, their weights, and how rows reach them."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Matrix, Norm, Router, Routing
from paceline.kernels.interface.formats import FP32
from paceline.kernels.interface.weights import Weights
from paceline.worker.config.layers import ExpertsSpec
from paceline.worker.layers.batch import SharedRows
from paceline.worker.layers.forward_pass import Residual
from paceline.worker.parallel.dispatch import Dispatcher
from paceline.worker.weights.checkpoint import Checkpoint


class ExpertLayer(Protocol):
    """Owns a rank's experts, the backend that runs them, and any exchange with other ranks."""

    def add_to(self, residual: Residual, x: Tensor, rows: SharedRows, scale: float) -> Tensor:
        """Adds the experts' sum for this rank's rows `x`. Returns all the ranks' rows' choices."""


class ExpertStacks(NamedTuple):
    """The matrices of a run of experts, of which the lowest id is `first`."""

    first: int
    gate_up: Matrix
    down: Matrix


class ExpertNorms(NamedTuple):
    """The norms of a model whose router and experts each norm the rows in their own way."""

    router: Norm
    experts: Norm


class ExpertRouter:
    """Chooses each row's experts."""

    def __init__(self, backend: Backend, router: Router, norms: ExpertNorms | None) -> None:
        self._backend, self._router, self._norms = backend, router, norms

    def route(self, x: Tensor, padding: Tensor | None) -> tuple[Tensor, Routing]:
        """Returns the rows as the experts read them, and their routing."""
        backend, scored = self._backend, x
        if norms := self._norms:
            scored, x = backend.rms_norm(x, norms.router), backend.rms_norm(x, norms.experts)
        return x, backend.route(scored, self._router, padding)


class LocalExperts:
    """Holds all of a layer's experts, so no row leaves this rank."""

    def __init__(self, backend: Backend, router: ExpertRouter, stacks: ExpertStacks) -> None:
        self._backend, self._router, self._stacks = backend, router, stacks

    def add_to(self, residual: Residual, x: Tensor, rows: SharedRows, scale: float) -> Tensor:
        x, routing = self._router.route(x, rows.padding)
        stacks = self._stacks
        residual.add(self._backend.add_experts, x, routing, stacks.gate_up, stacks.down, scale)
        return routing.experts


class ShardedExperts:
    """Holds a share of the experts. Rows travel to every rank, and integer sums return home."""

    def __init__(
        self, backend: Backend, router: ExpertRouter, stacks: ExpertStacks, dispatcher: Dispatcher
    ) -> None:
        self._backend, self._router, self._stacks = backend, router, stacks
        self._dispatcher = dispatcher

    def add_to(self, residual: Residual, x: Tensor, rows: SharedRows, scale: float) -> Tensor:
        backend, dispatcher, stacks = self._backend, self._dispatcher, self._stacks
        # Routing is row-invariant, so every rank repeats it and it need not be sent.
        x, routing = self._router.route(dispatcher.dispatch(x, rows.counts), rows.padding)
        sums = backend.experts(x, routing, stacks.first, stacks.gate_up, stacks.down)
        residual.add(backend.add_expert_sums, dispatcher.combine(sums, rows.counts), scale)
        return routing.experts


def load_router(checkpoint: Checkpoint, spec: ExpertsSpec, layer: str, hidden: int) -> Router:
    """Loads the router's weights, which are never quantised."""
    rule, count = spec.routing, spec.experts

    def vector(name: str) -> Tensor | None:
        return checkpoint.vector(layer + name, count) if name else None

    name = checkpoint.first_of([layer + name for name in rule.names])
    weights = checkpoint.read(name, (count, hidden))
    bias = checkpoint.bias(layer + rule.bias, count) if rule.bias else None
    if weights.format == FP32:  # It becomes two bf16 terms, since rounding would change choices.
        high = weights.values.bfloat16()
        weights = Weights.of_floats(torch.cat([high, (weights.values - high).bfloat16()]))
        bias = None if bias is None else torch.cat([bias, torch.zeros_like(bias)])
    scales, choice_bias = vector(rule.expert_scales), vector(rule.choice_bias)
    scorer = checkpoint.unrounded(weights, bias)
    if rule.scale != 1:
        scales = torch.full((count,), rule.scale, device=scorer.data.device)
    return Router(
        scorer=scorer,
        experts=count,
        top_k=rule.top_k,
        renormalise=rule.renormalise,
        choice_bias=choice_bias,
        groups=rule.groups,
        kept_groups=rule.kept_groups,
        scales=scales,
    )


def load_stacks(
    checkpoint: Checkpoint, spec: ExpertsSpec, layer: str, hidden: int, own: range
) -> ExpertStacks:
    """Loads the `own` experts, in whichever way they are stored."""
    count, inner = spec.experts, spec.inner_size
    stacked_gate_up, stacked_down = (layer + name for name in spec.stacked)
    each_gate, each_up, each_down = (layer + name for name in spec.separate)
    wide, narrow = (count, 2 * inner, hidden), (count, hidden, inner)
    if spec.alternating:
        order = torch.arange(2 * inner).view(-1, 2).T.flatten()
        weights, bias = _read_with_bias(checkpoint, stacked_gate_up, wide, own)
        gate_up = checkpoint.pack(weights.select(lambda x: x[:, order]), spec.gate, bias[:, order])
        weights, bias = _read_with_bias(checkpoint, stacked_down, narrow, own)
        down = checkpoint.pack(weights, bias=bias)
    elif checkpoint.first_of([stacked_gate_up, each_gate.format(0)]) == stacked_gate_up:
        gate_up = checkpoint.share(stacked_gate_up, wide, own, spec.gate)
        down = checkpoint.share(stacked_down, narrow, own)
    else:
        gate_up = checkpoint.stack([each_gate, each_up], (count, inner, hidden), own, spec.gate)
        down = checkpoint.stack([each_down], narrow, own)
    return ExpertStacks(own.start, gate_up, down)


def _read_with_bias(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int, int], own: range
) -> tuple[Weights, Tensor]:
    count, outputs, inputs = shape
    bias = checkpoint.tensors.read(f"{name}_bias", (count, outputs))[own.start : own.stop].float()
    if name not in checkpoint.tensors:
        return checkpoint.read(name, shape, own), bias
    stored = checkpoint.tensors.read(name, (count, inputs, outputs))[own.start : own.stop]
    return Weights.of_floats(stored.mT.contiguous()), bias
