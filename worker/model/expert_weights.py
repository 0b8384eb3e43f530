"""Loads a layer's router, and a rank's own experts in whichever way they are stored."""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Matrix, Router
from paceline.kernels.interface.formats import FP32
from paceline.kernels.interface.weights import Weights
from paceline.worker.model.load_context import LoadContext
from paceline.worker.spec.layers import ExpertsSpec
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
