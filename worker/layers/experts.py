"""A layer's routed experts: their router, their weights, and how rows reach them."""

from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, ExpertInner, Matrix, Norm, Router, Routing
from paceline.kernels.interface.formats import FP32, Gate
from paceline.kernels.interface.weights import Weights
from paceline.worker.config.layers import ExpertsSpec
from paceline.worker.layers.batch import SharedRows
from paceline.worker.layers.forward_pass import Residual
from paceline.worker.parallel.team import Columns
from paceline.worker.weights.checkpoint import Checkpoint


class ExpertLayer(Protocol):
    """Owns a rank's experts, the backend that runs them, and any exchange with other ranks."""

    def add_to(self, residual: Residual, x: Tensor, rows: SharedRows, scale: float) -> Tensor:
        """Adds the experts' sum for this home's rows `x`. Returns all the homes' rows' choices."""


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


class SlicedExperts:
    """Holds some columns of every expert, so each member of the only home works on every choice."""

    def __init__(
        self,
        backend: Backend,
        router: ExpertRouter,
        stacks: ExpertStacks,
        inner: Columns,
        outputs: Columns,
    ) -> None:
        self._backend, self._router, self._stacks = backend, router, stacks
        self._inner, self._outputs = inner, outputs

    def add_to(self, residual: Residual, x: Tensor, rows: SharedRows, scale: float) -> Tensor:
        backend, stacks = self._backend, self._stacks
        x, routing = self._router.route(x, rows.padding)
        part = backend.expert_inner(x, routing, stacks.gate_up)
        inner = ExpertInner(self._inner.gather(part.values), part.grouping)
        add = backend.add_expert_products
        residual.add_to_columns(self._outputs, add, inner, routing, stacks.down, scale)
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
    checkpoint: Checkpoint,
    spec: ExpertsSpec,
    layer: str,
    hidden: int,
    own: range,
    inner: range | None = None,
    outputs: range | None = None,
    *,
    movable: bool = False,
) -> ExpertStacks:
    """Loads the `own` experts, however they are stored: whole, or these columns of each product."""
    count, size, pack = spec.experts, spec.inner_size, partial(checkpoint.pack, movable=movable)
    inner = range(size) if inner is None else inner
    outputs = range(hidden) if outputs is None else outputs
    stacked_gate_up, stacked_down = (layer + name for name in spec.stacked)
    each_gate, each_up, each_down = (layer + name for name in spec.separate)
    wide, narrow = (count, 2 * size, hidden), (count, hidden, size)
    if checkpoint.first_of([stacked_gate_up, each_gate.format(0)]) != stacked_gate_up:
        each = count, size, hidden
        gate_up = pack(checkpoint.stack([each_gate, each_up], each, own, inner), spec.gate)
        return ExpertStacks(
            own.start, gate_up, pack(checkpoint.stack([each_down], narrow, own, outputs))
        )

    def load(name: str, shape: tuple[int, int, int], rows: Tensor, gate: Gate | None) -> Matrix:
        if not spec.alternating:
            return pack(_rows_of(checkpoint.read(name, shape, own), rows), gate)
        weights, bias = _read_with_bias(checkpoint, name, shape, own)
        return pack(_rows_of(weights, rows), gate, bias[:, rows])

    stored = torch.arange(2 * size)
    gates_and_ups = stored.view(size, 2).T if spec.alternating else stored.view(2, size)
    kept = gates_and_ups[:, inner.start : inner.stop].flatten()
    gate_up = load(stacked_gate_up, wide, kept, spec.gate)
    down = load(stacked_down, narrow, torch.arange(outputs.start, outputs.stop), None)
    return ExpertStacks(own.start, gate_up, down)


def _rows_of(stack: Weights, rows: Tensor) -> Weights:
    """Keeps these rows of each matrix. It reads no others, and copies none if all stay put."""
    kept = slice(None) if rows.equal(torch.arange(stack.values.shape[1])) else rows
    return Weights.joined([stack], lambda each: each[0][:, kept].contiguous(), stack.order)


def _read_with_bias(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int, int], own: range
) -> tuple[Weights, Tensor]:
    count, outputs, inputs = shape
    bias = checkpoint.tensors.read(f"{name}_bias", (count, outputs))[own.start : own.stop].float()
    if name not in checkpoint.tensors:
        return checkpoint.read(name, shape, own), bias
    stored = checkpoint.tensors.read(name, (count, inputs, outputs))[own.start : own.stop]
    return Weights.of_floats(stored.mT), bias
