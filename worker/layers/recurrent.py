import torch
from torch import Tensor

from paceline.kernels.interface.backend import DeltaRule, Norm
from paceline.worker.config.layers import GatedDeltaSpec
from paceline.worker.layers.forward_pass import ForwardPass, Residual
from paceline.worker.layers.load_context import LoadContext


class GatedDelta:
    """A recurrent mixer, with the state of the sequences whose home is this rank."""

    def __init__(self, load: LoadContext, spec: GatedDeltaSpec, layer: str) -> None:
        self._backend = load.backend
        checkpoint, prefix = load.checkpoint, f"{layer}linear_attn."
        hidden, heads = load.model.hidden_size, spec.value_heads
        inputs, values = {"qkv": spec.channels, "b": heads, "a": heads}, heads * spec.value_size
        self._in = checkpoint.matrices(
            {f"{prefix}in_proj_{name}.weight": size for name, size in inputs.items()}, hidden
        )
        self._gate = checkpoint.matrix({f"{prefix}in_proj_z.weight": values}, hidden)
        self._out = checkpoint.matrix({f"{prefix}out_proj.weight": hidden}, values)
        weight = checkpoint.vector(f"{prefix}norm.weight", spec.value_size)
        self._norm = Norm(weight.repeat(heads, 1), load.model.norm_epsilon)
        conv = checkpoint.vector(f"{prefix}conv1d.weight", spec.channels, 1, spec.conv_kernel_size)
        self._rule = DeltaRule(
            conv[:, 0].T.contiguous(),
            checkpoint.vector(f"{prefix}A_log", heads),
            checkpoint.vector(f"{prefix}dt_bias", heads),
            spec.key_heads,
            *load.caches.state(spec.cache, layer),
        )

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        backend = self._backend
        inputs, *rest = (backend.linear(x, matrix) for matrix in self._in)
        if rest:
            inputs = torch.cat([inputs, *rest], 1)
        mixed = backend.recur(inputs, self._rule, forward.metadata)
        backend.norm_heads(mixed, 0, self._norm)
        backend.gate(mixed, backend.linear(x, self._gate), silu=True)
        residual.add(backend.add_linear, mixed, self._out, 1.0)
