"""Cases for the kernels that keep something of a sequence from one step to the next."""

from collections.abc import Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from paceline.kernels.interface.backend import AttentionMetadata, Backend, DeltaRule, Norm
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.worker.proof.case import Case
from paceline.worker.proof.inputs import ints, noise, norm, spans_of, take, within
from paceline.worker.spec.layers import AttentionSpec, GatedDeltaSpec

_KV_TOLERANCE = 5e-3  # every backend's cache has 16 bits
_ATTENTION_REFERENCE_ROWS = 10  # they reach into each span
_MOST_REPLAYED = 3


def attention(rows: int, context: int, spec: AttentionSpec) -> Case:
    detail = f"{spec.heads} heads on {spec.kv_heads}, {spec.head_size} wide, context {context}"
    return Case(
        "attention",
        detail,
        rows,
        lambda backend: _Attention(backend, rows, context // BLOCK_ROWS, spec),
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

    def __init__(self, backend: Backend, rows: int, blocks: int, spec: AttentionSpec) -> None:
        self._backend, self._spec, self._spans = backend, spec, spans_of(rows)
        device, size, heads = backend.device, spec.head_size, spec.heads + spec.kv_heads
        self._frequencies = torch.tensor(spec.rope.frequencies, device=device)
        self._norm = norm((heads, size), device) if spec.qk_norm == "each head" else None
        self._qkv = noise("qkv", (rows, (heads + spec.kv_heads) * size), device)
        prefix, used = list(reversed(range(blocks))), blocks
        self._shared = [blocks, blocks // 2, 0, blocks][: len(self._spans)]
        self._tables = []
        for span, shared in zip(self._spans, self._shared, strict=True):
            own = range(used, used := used + -(-len(span) // BLOCK_ROWS))
            self._tables.append([*prefix[:shared], *own])
        self._cache = backend.new_kv_cache(used, spec.kv_heads, size)
        if blocks:
            kv = noise("context", (blocks * BLOCK_ROWS, 2 * spec.kv_heads * size), device)
            self._attend(kv, [range(len(kv))], [prefix], None)

    def __call__(self, part: range) -> Sequence[Tensor]:
        positions = []
        for span, shared in zip(self._spans, self._shared, strict=True):
            own, first = within(span, part), shared * BLOCK_ROWS
            positions.append(range(first + own.start, first + own.stop))
        return [self._attend(take(self._qkv, part), positions, self._tables, self._norm)]

    def _attend(
        self, qkv: Tensor, positions: list[range], tables: list[list[int]], heads: Norm | None
    ) -> Tensor:
        backend, spec = self._backend, self._spec
        metadata = _metadata(backend.device, positions, tables)
        rotation = backend.rotation(metadata.positions, self._frequencies)
        return backend.attention(qkv, rotation, self._cache, metadata, spec.scale, spec.mask, heads)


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
