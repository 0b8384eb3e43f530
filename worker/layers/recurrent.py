"""The mixer that keeps a fixed state for each sequence, in place of a cache of positions."""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import DeltaRule, Norm
from paceline.proto.limits import MAIN_GROUP
from paceline.worker.config.layers import GatedDeltaSpec
from paceline.worker.layers.forward_pass import ForwardPass, Residual
from paceline.worker.layers.load_context import LoadContext


class GatedDelta:
    """A recurrent mixer, with the state of the sequences whose home is this rank."""

    def __init__(self, load: LoadContext, spec: GatedDeltaSpec, layer: str) -> None:
        self._backend = load.backend
        checkpoint, prefix = load.checkpoint, f"{layer}{spec.module}."
        hidden, heads = load.model.hidden_size, spec.value_heads
        inputs, values = {"qkv": spec.channels, "b": heads, "a": heads}, heads * spec.value_size
        self._in = load.linears(
            {f"{prefix}in_proj_{name}.weight": size for name, size in inputs.items()}, hidden
        )
        self._gate = load.linear({f"{prefix}in_proj_z.weight": values}, hidden)
        self._out = load.linear({f"{prefix}out_proj.weight": hidden}, values)
        weight = checkpoint.vector(f"{prefix}norm.weight", spec.value_size)
        self._norm = Norm(weight.repeat(heads, 1), load.model.norm_epsilon)
        conv = checkpoint.vector(f"{prefix}conv1d.weight", spec.channels, 1, spec.conv_kernel_size)
        self._rule = DeltaRule(
            conv[:, 0].T.contiguous(),
            checkpoint.vector(f"{prefix}A_log", heads),
            checkpoint.vector(f"{prefix}dt_bias", heads),
            spec.key_heads,
            *load.caches.state(spec.cache, prefix),
        )

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        backend = self._backend
        inputs, *rest = (linear(x) for linear in self._in)
        if rest:
            inputs = torch.cat([inputs, *rest], 1)
        mixed = backend.recur(inputs, self._rule, forward.metadata[MAIN_GROUP])
        backend.norm_heads(mixed, 0, self._norm)
        backend.gate(mixed, self._gate(x), silu=True)
        self._out.add_to(residual, mixed)
