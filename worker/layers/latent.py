"""Latent attention, always in its absorbed form.

Expanding the latents into keys and values would make prompts cheaper, but it rounds differently,
and a row's bits may not depend on whether it is read in a prompt or in a verify.
"""

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Matrix, Norm
from paceline.kernels.interface.weights import Weights, dequantize
from paceline.worker.config.layers import LatentSpec
from paceline.worker.layers.forward_pass import ForwardPass, Residual
from paceline.worker.layers.load_context import LoadContext

_INNER_EPSILON = 1e-6  # whatever the config says of the other norms


class LatentAttention:
    """For the sequences whose home is this rank, with their latents."""

    def __init__(self, load: LoadContext, spec: LatentSpec, layer: str) -> None:
        self._spec, self._backend = spec, load.backend
        self._rotary, self._pool = load.rotary(spec.rope), load.caches.kv(spec.cache, layer)
        checkpoint, prefix, hidden = load.checkpoint, f"{layer}self_attn.", load.model.hidden_size
        self._load_queries(load, prefix)
        stored = checkpoint.read(
            f"{prefix}kv_a_proj_with_mqa.weight", (spec.cache.head_size, hidden)
        )
        order = torch.cat([torch.arange(spec.latent_size), spec.latent_size + self._half_split()])
        self._compress = checkpoint.pack(stored.select(lambda rows: rows[order]))
        weight = checkpoint.vector(f"{prefix}kv_a_layernorm.weight", spec.latent_size)
        self._latent_norm = Norm(weight[None], _INNER_EPSILON)
        self._load_expansion(load, prefix)
        self._out = checkpoint.matrix(
            {f"{prefix}o_proj.weight": hidden}, spec.heads * spec.value_size
        )

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        backend, spec, rotation = self._backend, self._spec, forward.rotation(self._rotary)
        latents = backend.linear(x, self._compress)
        backend.norm_heads(latents, 0, self._latent_norm)
        if self._narrowing:
            matrix, norm = self._narrowing
            x = backend.rms_norm(backend.linear(x, matrix), norm)
        absorbed = backend.linear_heads(backend.linear(x, self._plain), self._absorb)
        attended = backend.latent_attention(
            absorbed,
            backend.linear(x, self._turned),
            latents,
            rotation,
            self._pool.cache,
            forward.metadata,
            spec.scale,
            spec.mask.first,
        )
        residual.add(
            backend.add_linear, backend.linear_heads(attended, self._expand), self._out, 1.0
        )

    def _half_split(self) -> Tensor:
        """The order of rotated values that puts each one's partner half their number after it."""
        order = torch.arange(self._spec.rotated_size)
        return order.view(-1, 2).T.flatten() if self._spec.rotates_neighbours else order

    def _load_queries(self, load: LoadContext, prefix: str) -> None:
        spec, checkpoint, hidden = self._spec, load.checkpoint, load.model.hidden_size
        self._narrowing: tuple[Matrix, Norm] | None = None
        if rank := spec.query_rank:
            norm = Norm(checkpoint.vector(f"{prefix}q_a_layernorm.weight", rank), _INNER_EPSILON)
            self._narrowing = checkpoint.matrix({f"{prefix}q_a_proj.weight": rank}, hidden), norm
        outputs = spec.heads * (spec.plain_size + spec.rotated_size)
        name = f"{prefix}{'q_b' if rank else 'q'}_proj.weight"
        stored = checkpoint.read(name, (outputs, rank or hidden))
        by_head = torch.arange(outputs).view(spec.heads, -1)

        def part(columns: Tensor) -> Matrix:
            return checkpoint.pack(stored.select(lambda rows: rows[by_head[:, columns].flatten()]))

        self._plain = part(torch.arange(spec.plain_size))
        self._turned = part(spec.plain_size + self._half_split())

    def _load_expansion(self, load: LoadContext, prefix: str) -> None:
        """In 16 bits: its keys' half is used transposed, across the groups that share a scale."""
        spec, sizes = self._spec, [self._spec.plain_size, self._spec.value_size]
        shape = spec.heads * sum(sizes), spec.latent_size
        stored = load.checkpoint.read(f"{prefix}kv_b_proj.weight", shape)
        floats = dequantize(stored).bfloat16() if stored.format.group else stored.values
        keys, values = torch.split(floats.view(spec.heads, sum(sizes), -1), sizes, 1)
        self._absorb, self._expand = (
            load.checkpoint.pack(Weights.of_floats(each.contiguous())) for each in (keys.mT, values)
        )
