"""Cases for the kernels that keep something of a sequence from one step to the next."""

from collections.abc import Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMetadata, Backend, DeltaRule
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.worker.config.layers import AttentionSpec, GatedDeltaSpec, LatentSpec
from paceline.worker.selftest.case import Case, detail_of, ints, noise, norm, spans_of, take, within

_KV_TOLERANCE = 5e-3  # every backend's cache has 16 bits
_ATTENTION_REFERENCE_ROWS = 10  # they reach into each span
_MOST_REPLAYED = 3


def attention(rows: int, context: int, spec: AttentionSpec) -> Case:
    sizes = " and ".join(map(str, dict.fromkeys([spec.head_size, spec.cache.value_size])))
    detail = detail_of(
        f"{spec.heads} heads on {spec.kv_heads}, {sizes} wide, context {context}",
        f"window {spec.mask.window}" if spec.mask.window else None,
        "sinks" if spec.sinks else None,
    )
    return Case(
        "attention",
        detail,
        rows,
        lambda backend: _Heads(backend, rows, context // BLOCK_ROWS, spec),
        tolerance=_KV_TOLERANCE,
        may_round=True,
        reference_rows=_ATTENTION_REFERENCE_ROWS,
    )


def latent_attention(rows: int, context: int, spec: LatentSpec) -> Case:
    return Case(
        "latent_attention",
        f"{spec.heads} heads, {spec.latent_size} + {spec.rotated_size} wide, context {context}",
        rows,
        lambda backend: _Latents(backend, rows, context // BLOCK_ROWS, spec),
        tolerance=_KV_TOLERANCE,
        may_round=True,
        reference_rows=_ATTENTION_REFERENCE_ROWS,
    )


def recur(rows: int, max_drafts: int, spec: GatedDeltaSpec) -> Case:
    detail = f"{spec.value_heads} heads on {spec.key_heads}, {spec.key_size} x {spec.value_size}"
    return Case("recur", detail, rows, lambda backend: _Recurrence(backend, rows, max_drafts, spec))


def _metadata(
    device: torch.device,
    positions: Sequence[range],
    tables: Sequence[Sequence[int]],
    recurrence: Sequence[int] = (),
) -> AttentionMetadata:
    return AttentionMetadata(
        ints([0, *accumulate(map(len, positions))], device),
        ints(chain(*positions), device),
        ints(recurrence, device),
        ints([0, *accumulate(map(len, tables[:-1]))], device),
        ints(chain(*tables), device),
    )


class _Attention:
    """Sequences that share more or less of one long prefix, as after hits in the prefix cache.

    Rows from the middle of a span find those before them in the cache, so the batch runs first.
    """

    def __init__(
        self,
        backend: Backend,
        rows: int,
        blocks: int,
        spec: AttentionSpec | LatentSpec,
        queries: int,
    ) -> None:
        """A row of its inputs has `queries` values of queries, and then what is cached."""
        self._backend, self._spans, device, kv = backend, spans_of(rows), backend.device, spec.cache
        self._frequencies = torch.tensor(spec.rope.frequencies, device=device)
        cached = kv.kv_heads * (kv.head_size + kv.value_size)
        self._inputs = noise("qkv", (rows, queries + cached), device)
        prefix, used = list(reversed(range(blocks))), blocks
        self._shared = [blocks, blocks // 2, 0, blocks][: len(self._spans)]
        self._tables = []
        for span, shared in zip(self._spans, self._shared, strict=True):
            own = range(used, used := used + -(-len(span) // BLOCK_ROWS))
            self._tables.append([*prefix[:shared], *own])
        self._cache = backend.new_kv_cache(used, kv.kv_heads, kv.head_size, kv.value_size)
        if blocks:
            context = noise("context", (blocks * BLOCK_ROWS, cached), device)
            self._fill(context, _metadata(device, [range(len(context))], [prefix]))

    def __call__(self, part: range) -> Sequence[Tensor]:
        positions = []
        for span, shared in zip(self._spans, self._shared, strict=True):
            own, first = within(span, part), shared * BLOCK_ROWS
            positions.append(range(first + own.start, first + own.stop))
        metadata = _metadata(self._backend.device, positions, self._tables)
        return [self._attend(take(self._inputs, part), metadata)]

    def _rotation(self, metadata: AttentionMetadata) -> Tensor:
        return self._backend.rotation(metadata.positions, self._frequencies)

    def _fill(self, context: Tensor, metadata: AttentionMetadata) -> None:
        raise NotImplementedError

    def _attend(self, inputs: Tensor, metadata: AttentionMetadata) -> Tensor:
        raise NotImplementedError


class _Heads(_Attention):
    def __init__(self, backend: Backend, rows: int, blocks: int, spec: AttentionSpec) -> None:
        self._spec, shape = spec, (spec.heads + spec.kv_heads, spec.head_size)
        self._norm = norm(shape, backend.device) if spec.qk_norm == "each head" else None
        self._sinks = noise("sinks", (spec.heads,), backend.device, 3) if spec.sinks else None
        super().__init__(backend, rows, blocks, spec, spec.heads * spec.head_size)

    def _fill(self, context: Tensor, metadata: AttentionMetadata) -> None:
        self._backend.attention(context, self._rotation(metadata), self._cache, metadata, 1.0)

    def _attend(self, inputs: Tensor, metadata: AttentionMetadata) -> Tensor:
        # Not the model's own scale, which may rely on its weights to keep the scores in range.
        how = self._spec.head_size**-0.5, self._spec.mask, self._norm, self._sinks
        return self._backend.attention(
            inputs, self._rotation(metadata), self._cache, metadata, *how
        )


class _Latents(_Attention):
    def __init__(self, backend: Backend, rows: int, blocks: int, spec: LatentSpec) -> None:
        self._spec, size = spec, spec.cache.head_size
        self._widths = [spec.heads * spec.latent_size, spec.heads * spec.rotated_size, size]
        super().__init__(backend, rows, blocks, spec, spec.heads * size)

    def _fill(self, context: Tensor, metadata: AttentionMetadata) -> None:
        none = context.new_empty(len(context), 0)
        self._run([none, none, context], metadata)

    def _attend(self, inputs: Tensor, metadata: AttentionMetadata) -> Tensor:
        return self._run(
            [part.contiguous() for part in torch.split(inputs, self._widths, 1)], metadata
        )

    def _run(self, parts: list[Tensor], metadata: AttentionMetadata) -> Tensor:
        (queries, turned, latents), scale = parts, self._spec.cache.head_size**-0.5
        return self._backend.latent_attention(
            queries, turned, latents, self._rotation(metadata), self._cache, metadata, scale
        )


class _Recurrence:
    """Sequences from their start. A part reaches the middle of one by a prefill and a verify."""

    def __init__(self, backend: Backend, rows: int, max_drafts: int, spec: GatedDeltaSpec) -> None:
        self._backend, self._spans, device = backend, spans_of(rows), backend.device
        self._most_replayed = min(max_drafts, _MOST_REPLAYED)
        self._x = noise("x", (rows, spec.cache.input_size), device)
        shapes = spec.cache.shapes(max_drafts)
        self._rule = DeltaRule(
            noise("filter", (spec.conv_kernel_size, spec.channels), device, 0.5),
            noise("rate", (spec.value_heads,), device) - 3,  # slow, so that early rows still count
            noise("bias", (spec.value_heads,), device),
            spec.key_heads,
            *(torch.zeros(len(self._spans), *shape, device=device) for shape in shapes),
        )

    def __call__(self, part: range) -> Sequence[Tensor]:
        positions, orders = [within(span, part) for span in self._spans], []
        for entry, own in enumerate(positions):
            replayed = self._lead_up_to(entry, own.start) if own and own.start else 0
            orders += [entry, replayed, len(own)]
        return [self._scan(part, positions, orders)]

    def _lead_up_to(self, entry: int, position: int) -> int:
        """Returns the accepted drafts, which the next span must replay."""
        drafts, first = min(self._most_replayed, position - 1), self._spans[entry].start
        anchor = position - 1 - drafts
        for own, kept in (range(anchor), anchor), (range(anchor, position), 1):
            if own:
                self._scan(range(first + own.start, first + own.stop), [own], [entry, 0, kept])
        return drafts

    def _scan(self, rows: range, positions: list[range], orders: list[int]) -> Tensor:
        metadata = _metadata(self._backend.device, positions, [[]] * len(positions), orders)
        return self._backend.recur(take(self._x, rows), self._rule, metadata)
