import torch
from torch import Tensor

from paceline.kernels.interface.backend import Norm
from paceline.worker.config.layers import AttentionSpec
from paceline.worker.layers.forward_pass import ForwardPass, Residual
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.weights.checkpoint import join


def _half_of_each_head(rows: Tensor, size: int, half: int) -> Tensor:
    """A gated head stores its query's rows, then its gate's."""
    return rows.view(-1, 2, size, rows.shape[1])[:, half].flatten(0, 1)


class Attention:
    """Grouped-query attention for the sequences whose home is this rank, with their KV."""

    def __init__(self, load: LoadContext, spec: AttentionSpec, layer: str) -> None:
        self._spec, self._model, self._backend = spec, load.model, load.backend
        self._rotary, self._pool = load.rotary(spec.rope), load.caches.kv(spec.cache, layer)
        prefix, size = f"{layer}self_attn.", spec.head_size
        values = spec.kv_heads * spec.cache.value_size
        sizes = {"q": spec.heads * size, "k": spec.kv_heads * size, "v": values}
        self._load_projections(load, prefix, sizes)
        self._load_norms(load, prefix, sizes)
        self._sinks = (
            load.checkpoint.vector(prefix + spec.sinks, spec.heads) if spec.sinks else None
        )
        self._scale = load.model.residual_scale * spec.value_scale

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        backend, spec, rotation = self._backend, self._spec, forward.rotation(self._rotary)
        qkv = backend.linear(x, self._qkv)
        for first, norm in self._early_norms:
            backend.norm_heads(qkv, first, norm)
        metadata = forward.window_metadata if self._pool.is_window else forward.metadata
        attended = backend.attention(
            qkv,
            rotation,
            self._pool.cache,
            metadata,
            spec.scale,
            spec.mask,
            self._norm,
            self._sinks,
        )
        if self._gate:
            backend.gate(attended, backend.linear(x, self._gate))
        residual.add(backend.add_linear, attended, self._out, self._scale)

    def add_context(self, x: Tensor, forward: ForwardPass) -> None:
        """Caches the keys and values of rows that have no queries."""
        assert self._kv
        backend, rotation = self._backend, forward.rotation(self._rotary)
        kv = backend.linear(x, self._kv)
        backend.attention(
            kv, rotation, self._pool.cache, forward.metadata, 1.0, norm=self._key_norm
        )

    def _load_projections(self, load: LoadContext, prefix: str, sizes: dict[str, int]) -> None:
        spec, checkpoint, hidden = self._spec, load.checkpoint, load.model.hidden_size
        q, k, v = (f"{prefix}{x}_proj.weight" for x in "qkv")
        parts = checkpoint.parts(
            {q: sizes["q"] * (1 + spec.gated), k: sizes["k"]}, inputs := spec.joined_rows * hidden
        )
        parts[v] = parts[k] if spec.values_from == "k" else checkpoint.read(v, (sizes["v"], inputs))
        self._gate = None
        if spec.gated:
            both, size = parts[q], spec.head_size
            self._gate = checkpoint.pack(both.select(lambda x: _half_of_each_head(x, size, 1)))
            parts[q] = both.select(lambda x: _half_of_each_head(x, size, 0))

        def bias(outputs: dict[str, int]) -> Tensor:
            return torch.cat(
                [checkpoint.bias(f"{prefix}{x}_proj.bias", n) for x, n in outputs.items()]
            )

        self._qkv = checkpoint.pack(join(parts), bias=bias(sizes) if spec.qkv_bias else None)
        self._kv = checkpoint.pack(join({k: parts[k], v: parts[v]})) if spec.takes_context else None
        out = checkpoint.read(
            f"{prefix}o_proj.weight", (hidden, spec.heads * spec.cache.value_size)
        )
        self._out = checkpoint.pack(out, bias=bias({"o": hidden}) if spec.out_bias else None)

    def _load_norms(self, load: LoadContext, prefix: str, sizes: dict[str, int]) -> None:
        kind, model = self._spec.qk_norm, load.model

        def norm(names: str, width: int) -> Norm:
            rows = []
            for name in names:
                weight = load.checkpoint.vector(f"{prefix}{name}_norm.weight", width)
                rows.append((weight + model.norm_offset).repeat(sizes[name] // width, 1))
            return Norm(torch.cat(rows), model.norm_epsilon)

        self._norm = self._key_norm = None
        self._early_norms = []  # each with its first column
        if kind == "each head":
            self._norm = norm("qk", self._spec.head_size)
            self._key_norm = Norm(self._norm.weight[self._spec.heads :].clone(), model.norm_epsilon)
        elif kind == "all heads":
            self._early_norms = [(0, norm("q", sizes["q"])), (sizes["q"], norm("k", sizes["k"]))]
        if self._spec.norms_values:
            shape = self._spec.kv_heads, self._spec.cache.value_size
            ones = Norm(torch.ones(shape, device=load.backend.device), model.norm_epsilon)
            self._early_norms.append((sizes["q"] + sizes["k"], ones))
