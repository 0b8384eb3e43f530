"""The cases for a model: every kernel that it runs, at its widths and in its formats."""

from collections.abc import Iterator
from copy import copy
from typing import Self

from paceline.kernels.interface.formats import BF16, FP16, WeightFormat
from paceline.worker.proof import matrices, mixers, picks, rowwise
from paceline.worker.proof.case import Case, Effort, distinct
from paceline.worker.spec.layers import AttentionSpec, DenseSpec, ExpertsSpec, GatedDeltaSpec
from paceline.worker.spec.model import ModelSpec
from paceline.worker.spec.stored.format import SHARED_EXPERT


class Catalogue:
    """`half` says that the checkpoint's 16-bit weights are fp16."""

    def __init__(self, spec: ModelSpec, effort: Effort, *, half: bool = False) -> None:
        def held(kind: WeightFormat) -> WeightFormat:
            return FP16 if half and kind == BF16 else kind

        self._spec, self._effort = spec, effort
        self._rows, self._hidden = effort.rows, spec.hidden_size
        self._layers, self._tables = held(spec.weights.of_layers), held(spec.weights.of_tables)
        self._unrounded = held(BF16)

    def all(self) -> list[Case]:
        return distinct([*self.mixers(), *self.mlps(), *self.tables(), *self.picks()])

    def mixers(self) -> Iterator[Case]:
        mixers = (layer.mixer for layer in self._spec.layers)
        held = (
            (mixer, self._spec.weights.of_part(i, mixer.module)) for i, mixer in enumerate(mixers)
        )
        for mixer, kind in dict.fromkeys(held):
            own = self._with_layers_in(kind)
            yield from (
                own._attention(mixer)
                if isinstance(mixer, AttentionSpec)
                else own._recurrence(mixer)
            )

    def mlps(self) -> Iterator[Case]:
        for mlp in dict.fromkeys(layer.mlp for layer in self._spec.layers):
            yield from self._experts(mlp) if isinstance(mlp, ExpertsSpec) else self._dense(mlp)

    def tables(self) -> Iterator[Case]:
        effort, hidden, vocabulary = self._effort, self._hidden, self._spec.vocab_size
        yield matrices.embed(self._rows, effort.outputs(vocabulary), hidden, self._tables)
        yield rowwise.rms_norm(self._rows, hidden)
        share = effort.outputs(max(vocabulary // effort.ranks, 2))
        yield matrices.head(effort.logit_rows, share, hidden, self._tables)

    def picks(self) -> Iterator[Case]:
        spec = self._spec
        yield from picks.cases(self._effort.logit_rows, spec.vocab_size // spec.ids_per_token)

    def _with_layers_in(self, kind: WeightFormat) -> Self:
        other = copy(self)
        other._layers = self._unrounded if kind == BF16 else kind
        return other

    def _attention(self, spec: AttentionSpec) -> Iterator[Case]:
        rows, queries = self._rows, spec.heads * spec.head_size
        yield self._linear(queries + 2 * spec.kv_heads * spec.head_size)
        if spec.qk_norm == "all heads":
            yield rowwise.norm_heads(rows, 1, queries)
        yield rowwise.rotation(rows, self._spec.context, spec.rope)
        yield mixers.attention(rows, self._effort.context, spec)
        if spec.gated:
            yield self._linear(queries)
            yield rowwise.gate(rows, queries, queries)
        yield self._add_linear(queries)

    def _recurrence(self, spec: GatedDeltaSpec) -> Iterator[Case]:
        rows, values = self._rows, spec.value_heads * spec.value_size
        if self._layers == self._tables:
            yield self._linear(spec.cache.input_size)
        else:  # a checkpoint leaves the gates unquantised, so they are a matrix of their own
            yield self._linear(spec.channels)
            yield matrices.linear(rows, 2 * spec.value_heads, self._hidden, self._tables)
        yield mixers.recur(rows, self._effort.max_drafts, spec)
        yield rowwise.norm_heads(rows, spec.value_heads, spec.value_size)
        yield self._linear(values)
        yield rowwise.gate(rows, values, values, silu=True)
        yield self._add_linear(values)

    def _dense(self, spec: DenseSpec) -> Iterator[Case]:
        yield self._linear(spec.inner_size, gated=True)
        if spec.output_gate:
            yield matrices.linear(self._rows, 1, self._hidden, self._unrounded)
            yield rowwise.gate(self._rows, spec.inner_size, 1)
        yield self._add_linear(spec.inner_size)

    def _experts(self, spec: ExpertsSpec) -> Iterator[Case]:
        effort, rows, hidden = self._effort, self._rows, self._hidden
        yield matrices.route(rows, spec.experts, hidden, spec.routing, self._unrounded)
        count = max(spec.experts // effort.ranks, spec.routing.top_k)
        count = min(count, effort.most_experts or count)
        top_k, inner = min(spec.routing.top_k, count), effort.outputs(spec.inner_size)
        yield matrices.experts(rows, count, top_k, inner, hidden, self._layers)
        if spec.shared:
            layers = range(len(self._spec.layers))
            for kind in dict.fromkeys(self._spec.weights.of_part(i, SHARED_EXPERT) for i in layers):
                yield from self._with_layers_in(kind)._dense(spec.shared)

    def _linear(self, outputs: int, *, gated: bool = False) -> Case:
        outputs = self._effort.outputs(outputs)
        return matrices.linear(self._rows, outputs, self._hidden, self._layers, gated)

    def _add_linear(self, inputs: int) -> Case:
        outputs = self._effort.outputs(self._hidden)
        return matrices.add_linear(self._rows, outputs, inputs, self._layers)
