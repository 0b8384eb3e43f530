import torch
from torch import Tensor

from paceline.worker.model.forward_pass import ForwardPass
from paceline.worker.model.load_context import LoadContext
from paceline.worker.spec.layers import AttentionSpec
from paceline.worker.weights.checkpoint import join


def _half_of_each_head(rows: Tensor, size: int, half: int) -> Tensor:
    """A gated head stores its query's rows, then its gate's."""
    return rows.view(-1, 2, size, rows.shape[1])[:, half].flatten(0, 1)


class Attention:
    """Grouped-query attention for the sequences whose home is this rank, with their KV."""

    def __init__(self, load: LoadContext, spec: AttentionSpec, layer: str) -> None:
        self._spec, self._model, self._backend = spec, load.model, load.backend
        self._rotary, self._pool = load.rotary(spec.rope), load.caches.kv(spec.cache)
        prefix, size = f"{layer}self_attn.", spec.head_size
        sizes = {"q": spec.heads * size, "k": spec.kv_heads * size, "v": spec.kv_heads * size}
        self._load_projections(load, prefix, sizes)
        self._norms = self._load_norms(load, prefix, sizes)
        self._bias = None
        if spec.qkv_bias:
            vector = load.checkpoint.vector
            self._bias = torch.cat([vector(f"{prefix}{x}_proj.bias", n) for x, n in sizes.items()])

    def add_to(self, residual: Tensor, x: Tensor, forward: ForwardPass) -> None:
        backend, spec, rotation = self._backend, self._spec, forward.rotation(self._rotary)
        qkv = backend.linear(x, self._qkv)
        if self._bias is not None:
            qkv += self._bias
        for first, weights in self._norms:
            backend.norm_heads(qkv, first, weights, self._model.norm_epsilon)
        attended = backend.attention(
            qkv, rotation, self._pool.cache, forward.metadata, spec.scale, spec.mask
        )
        if self._gate:
            backend.gate(attended, backend.linear(x, self._gate))
        backend.add_linear(residual, attended, self._out, self._model.residual_scale)

    def add_context(self, x: Tensor, forward: ForwardPass) -> None:
        """Caches the keys and values of rows that have no queries."""
        assert self._kv
        backend, rotation = self._backend, forward.rotation(self._rotary)
        kv = backend.linear(x, self._kv)
        backend.norm_heads(kv, 0, self._key_norm, self._model.norm_epsilon)
        backend.attention(kv, rotation, self._pool.cache, forward.metadata, 1.0)

    def _load_projections(self, load: LoadContext, prefix: str, sizes: dict[str, int]) -> None:
        spec, checkpoint, hidden = self._spec, load.checkpoint, load.model.hidden_size
        stored = sizes | {"q": sizes["q"] * (1 + spec.gated)}
        parts = checkpoint.parts({f"{prefix}{x}_proj.weight": n for x, n in stored.items()}, hidden)
        q, k, v = parts
        self._gate = None
        if spec.gated:
            both, size = parts[q], spec.head_size
            self._gate = checkpoint.pack(both.select(lambda x: _half_of_each_head(x, size, 1)))
            parts[q] = both.select(lambda x: _half_of_each_head(x, size, 0))
        self._qkv = checkpoint.pack(join(parts))
        self._kv = checkpoint.pack(join({k: parts[k], v: parts[v]})) if spec.takes_context else None
        self._out = checkpoint.matrix({f"{prefix}o_proj.weight": hidden}, sizes["q"])

    def _load_norms(
        self, load: LoadContext, prefix: str, sizes: dict[str, int]
    ) -> list[tuple[int, Tensor]]:
        """For each call of `norm_heads`: its first column, and each head's weights."""
        if self._spec.qk_norm == "none":
            return []
        each_head, norms = self._spec.qk_norm == "each head", []
        for name in "qk":
            width = self._spec.head_size if each_head else sizes[name]
            weight = load.checkpoint.vector(f"{prefix}{name}_norm.weight", width)
            norms.append((weight + load.model.norm_offset).repeat(sizes[name] // width, 1))
        self._key_norm = norms[1]
        return [(0, torch.cat(norms))] if each_head else [(0, norms[0]), (sizes["q"], norms[1])]
