import torch
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMetadata, DeltaRule
from paceline.worker.model.load_context import LoadContext


class GatedDelta:
    """A recurrent layer, with the state of the sequences whose home is this rank."""

    def __init__(self, load: LoadContext, prefix: str) -> None:
        config, checkpoint, shape = load.config, load.checkpoint, load.config.recurrent
        assert shape
        self._shape, self._backend, self._epsilon = shape, load.backend, config.norm_epsilon
        hidden, heads = config.hidden_size, shape.value_heads
        inputs = {"qkv": shape.channels, "b": heads, "a": heads}
        self._in = checkpoint.matrices(
            {f"{prefix}in_proj_{name}.weight": size for name, size in inputs.items()}, hidden
        )
        self._gate = checkpoint.matrix(
            {f"{prefix}in_proj_z.weight": heads * shape.value_size}, hidden
        )
        self._out = checkpoint.matrix(
            {f"{prefix}out_proj.weight": hidden}, heads * shape.value_size
        )
        self._norm = checkpoint.vector(f"{prefix}norm.weight", shape.value_size).repeat(heads, 1)
        taps = checkpoint.vector(f"{prefix}conv1d.weight", shape.channels, 1, shape.taps)
        self._weights = (
            taps[:, 0].T.contiguous(),
            checkpoint.vector(f"{prefix}A_log", heads),
            checkpoint.vector(f"{prefix}dt_bias", heads),
        )

    def allocate(self, entries: int, max_drafts: int) -> None:
        states, inputs = (
            torch.empty(entries, *shape, device=self._backend.device)
            for shape in self._shape.entry_shapes(max_drafts)
        )
        self._rule = DeltaRule(*self._weights, self._shape.key_heads, states, inputs)

    def copy(self, source: int, target: int) -> None:
        for pool in (self._rule.states, self._rule.inputs):
            pool[target].copy_(pool[source])

    def add_to(
        self, residual: Tensor, x: Tensor, rotation: Tensor, metadata: AttentionMetadata
    ) -> None:
        backend = self._backend
        inputs, *rest = (backend.linear(x, matrix) for matrix in self._in)
        if rest:
            backend.flush()
            inputs = torch.cat([inputs, *rest], 1)
        mixed = backend.recur(inputs, self._rule, metadata)
        backend.norm_heads(mixed, 0, self._norm, self._epsilon)
        backend.gate(mixed, backend.linear(x, self._gate), silu=True)
        backend.add_linear(residual, mixed, self._out, 1.0)
