import torch
from torch import Tensor

from paceline.kernels.interface.backend import CAUSAL, AttentionMask, AttentionMetadata
from paceline.worker.model.load_context import LoadContext
from paceline.worker.weights.rows import join


def _half_of_each_head(rows: Tensor, size: int, half: int) -> Tensor:
    """A gated head stores its query's rows, then its gate's."""
    return rows.view(-1, 2, size, rows.shape[1])[:, half].flatten(0, 1)


class Rotary:
    def __init__(self, load: LoadContext) -> None:
        self._backend, self._amplitude = load.backend, load.config.rope_amplitude
        self._frequencies = torch.tensor(load.config.rope_frequencies, device=load.backend.device)

    def __call__(self, metadata: AttentionMetadata) -> Tensor:
        rotation = self._backend.rotation(metadata.positions, self._frequencies)
        return rotation if self._amplitude == 1 else rotation.mul_(self._amplitude)


class Attention:
    """Grouped-query attention for the sequences whose home is this rank, with their KV."""

    def __init__(
        self,
        load: LoadContext,
        prefix: str,
        mask: AttentionMask = CAUSAL,
        *,
        takes_context: bool = False,
    ) -> None:
        config, checkpoint = load.config, load.checkpoint
        self._config, self._backend, self._sight = config, load.backend, mask
        hidden, size = config.hidden_size, config.head_size
        sizes = {"q": config.heads * size, "k": config.kv_heads * size, "v": config.kv_heads * size}
        q, k, v = (
            checkpoint.weights(f"{prefix}{name}_proj.weight", (rows, hidden))
            for name, rows in (sizes | {"q": sizes["q"] * (1 + config.attention_gate)}).items()
        )
        self._gate = self._bias = None
        if config.attention_gate:
            self._gate = checkpoint.pack(q.select(lambda rows: _half_of_each_head(rows, size, 1)))
            q = q.select(lambda rows: _half_of_each_head(rows, size, 0))
        self._qkv = checkpoint.pack(join([q, k, v]))
        self._kv = checkpoint.pack(join([k, v])) if takes_context else None
        self._out = checkpoint.matrix({f"{prefix}o_proj.weight": hidden}, sizes["q"])
        if config.qkv_bias:
            biases = [
                checkpoint.vector(f"{prefix}{name}_proj.bias", n) for name, n in sizes.items()
            ]
            self._bias = torch.cat(biases)
        self._norms: list[tuple[int, Tensor]] = []  # the first column, and each head's weights
        if config.qk_norm != "none":
            norms = []
            for name in "qk":
                width = size if config.qk_norm == "each head" else sizes[name]
                weight = (
                    checkpoint.vector(f"{prefix}{name}_norm.weight", width) + config.norm_offset
                )
                norms.append(weight.repeat(sizes[name] // width, 1))
            self._key_norm = norms[1]
            together = config.qk_norm == "each head"
            self._norms = (
                [(0, torch.cat(norms))] if together else [(0, norms[0]), (sizes["q"], norms[1])]
            )

    def allocate_kv(self, blocks: int) -> None:
        config = self._config
        self._cache = self._backend.new_kv_cache(blocks, config.kv_heads, config.head_size)

    def add_to(
        self, residual: Tensor, x: Tensor, rotation: Tensor, metadata: AttentionMetadata
    ) -> None:
        backend, config = self._backend, self._config
        qkv = backend.linear(x, self._qkv)
        if self._bias is not None:
            backend.flush()
            qkv += self._bias
        for first, weights in self._norms:
            backend.norm_heads(qkv, first, weights, config.norm_epsilon)
        scale = config.attention_scale
        attended = backend.attention(qkv, rotation, self._cache, metadata, scale, self._sight)
        if self._gate:
            backend.gate(attended, backend.linear(x, self._gate))
        backend.add_linear(residual, attended, self._out, config.residual_scale)

    def add_context(self, x: Tensor, rotation: Tensor, metadata: AttentionMetadata) -> None:
        """Caches the keys and values of rows that have no queries."""
        assert self._kv
        kv = self._backend.linear(x, self._kv)
        self._backend.norm_heads(kv, 0, self._key_norm, self._config.norm_epsilon)
        self._backend.attention(kv, rotation, self._cache, metadata, 1.0)
