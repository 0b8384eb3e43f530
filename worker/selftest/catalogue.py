"""The cases for a model: every kernel that it runs, at its widths and in its formats."""

from collections.abc import Iterator

from paceline.kernels.interface.formats import BF16, FP16, Gate, WeightFormat
from paceline.worker.config.layers import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentSpec,
)
from paceline.worker.config.model import ModelSpec
from paceline.worker.selftest import matrices, mixers, rowwise
from paceline.worker.selftest.case import Case, Effort, distinct


class Catalogue:
    """Lists a model's cases. `half` says that its checkpoint's 16-bit weights are fp16."""

    def __init__(self, spec: ModelSpec, effort: Effort, *, half: bool = False) -> None:
        self._spec, self._effort = spec, effort
        self._rows, self._hidden = effort.rows, spec.hidden_size
        self._unrounded = FP16 if half else BF16
        self._tables = self._held(spec.weights.of_tables)

    def all(self) -> list[Case]:
        return distinct([*self.mixers(), *self.mlps(), *self.tables(), *self.sampling()])

    def mixers(self) -> Iterator[Case]:
        held = (
            (mixer, self._held(self._spec.weights.of_part(index, mixer.module)))
            for index, layer in enumerate(self._spec.layers)
            for mixer in layer.mixers
        )
        for mixer, kind in dict.fromkeys(held):
            match mixer:
                case AttentionSpec():
                    yield from self._attention(mixer, kind)
                case LatentSpec():
                    yield from self._latent(mixer, kind)
                case GatedDeltaSpec():
                    yield from self._recurrence(mixer, kind)

    def mlps(self) -> Iterator[Case]:
        layers, held = enumerate(self._spec.layers), []
        mlps = [(index, mlp) for index, layer in layers for mlp in layer.mlps]
        routed = (
            (mlp, self._spec.weights.of_experts(index, mlp.module))
            for index, mlp in mlps
            if isinstance(mlp, ExpertsSpec)
        )
        for experts, kind in dict.fromkeys(routed):
            yield from self._experts(experts, self._held(kind))
        for index, mlp in mlps:
            if isinstance(dense := mlp.shared if isinstance(mlp, ExpertsSpec) else mlp, DenseSpec):
                held.append((dense, self._spec.weights.of_part(index, dense.module)))
        for dense, kind in dict.fromkeys(held):
            yield from self._dense(dense, self._held(kind))

    def tables(self) -> Iterator[Case]:
        effort, hidden, vocabulary = self._effort, self._hidden, self._spec.vocab_size
        yield matrices.embed(self._rows, effort.outputs(vocabulary), hidden, self._tables)
        yield rowwise.rms_norm(self._rows, hidden)
        share = effort.outputs(max(vocabulary // effort.ranks, 2))
        rows = effort.logit_rows * effort.ranks  # Its share meets the rows of every home.
        yield matrices.head(rows, share, hidden, self._tables)
        if self._spec.logit_cap:
            yield rowwise.soft_cap(rows, share, self._spec.logit_cap)

    def sampling(self) -> Iterator[Case]:
        rows, size = self._effort.logit_rows, self._spec.vocab_size // self._spec.ids_per_token
        yield from rowwise.sampling(rows, size)
        if not self._effort.batches_only:
            yield rowwise.processed_logits(size)

    def _held(self, kind: WeightFormat) -> WeightFormat:
        return self._unrounded if kind == BF16 else kind

    def _attention(self, spec: AttentionSpec, kind: WeightFormat) -> Iterator[Case]:
        rows, queries = self._rows, spec.heads * spec.head_size
        values = spec.cache.value_size
        yield self._linear(
            kind, queries + spec.kv_heads * (spec.head_size + values), biased=spec.qkv_bias
        )
        if spec.norms_values:
            yield rowwise.norm_heads(rows, spec.kv_heads, values)
        if spec.qk_norm == "all heads":
            yield rowwise.norm_heads(rows, 1, queries)
        yield rowwise.rotation(rows, self._spec.context, spec.rope)
        yield mixers.attention(rows, self._effort.context, spec)
        if spec.gated:
            yield self._linear(kind, queries)
            yield rowwise.gate(rows, queries, queries)
        yield self._add_linear(kind, spec.heads * values, spec.out_bias)

    def _latent(self, spec: LatentSpec, kind: WeightFormat) -> Iterator[Case]:
        effort, rows, latent = self._effort, self._rows, spec.latent_size
        yield self._linear(kind, spec.cache.head_size)
        yield rowwise.norm_heads(rows, 1, latent)
        if spec.query_rank:
            yield self._linear(kind, spec.query_rank)
            yield rowwise.rms_norm(rows, spec.query_rank)
        for size in spec.plain_size, spec.rotated_size:
            outputs = effort.outputs(spec.heads * size)
            yield matrices.linear(rows, outputs, spec.query_rank or self._hidden, kind)
        heads = min(spec.heads, effort.most_experts or spec.heads)
        for outputs, inputs in (latent, spec.plain_size), (spec.value_size, latent):
            yield matrices.linear_heads(rows, heads, effort.outputs(outputs), inputs, self._tables)
        yield rowwise.rotation(rows, self._spec.context, spec.rope)
        yield mixers.latent_attention(rows, effort.context, spec)
        yield self._add_linear(kind, spec.heads * spec.value_size)

    def _recurrence(self, spec: GatedDeltaSpec, kind: WeightFormat) -> Iterator[Case]:
        rows, values = self._rows, spec.value_heads * spec.value_size
        if kind == self._tables:
            yield self._linear(kind, spec.cache.input_size)
        else:  # a checkpoint leaves the gates unquantised, so they are a matrix of their own
            yield self._linear(kind, spec.channels)
            yield matrices.linear(rows, 2 * spec.value_heads, self._hidden, self._tables)
        yield mixers.recur(rows, self._effort.max_drafts, spec)
        yield rowwise.norm_heads(rows, spec.value_heads, spec.value_size)
        yield self._linear(kind, values)
        yield rowwise.gate(rows, values, values, silu=True)
        yield self._add_linear(kind, values)

    def _dense(self, spec: DenseSpec, kind: WeightFormat) -> Iterator[Case]:
        yield self._linear(kind, spec.inner_size, spec.gate)
        if spec.output_gate:
            yield matrices.linear(self._rows, 1, self._hidden, self._unrounded)
            yield rowwise.gate(self._rows, spec.inner_size, 1)
        yield self._add_linear(kind, spec.inner_size)

    def _experts(self, spec: ExpertsSpec, kind: WeightFormat) -> Iterator[Case]:
        effort, hidden = self._effort, self._hidden
        rows = self._rows * effort.ranks  # They meet the rows of every home.
        routing = rows, spec.experts, hidden, spec.routing, self._unrounded
        yield matrices.route(*routing)
        if spec.routing.choice_bias:  # some of these are stored in fp32, which no config says
            yield matrices.route(*routing, halves=True)
        count = max(spec.experts // effort.ranks, spec.routing.top_k)
        count = min(count, effort.most_experts or count)
        top_k, inner = min(spec.routing.top_k, count), effort.outputs(spec.inner_size)
        shape = count, top_k, inner, hidden
        yield matrices.experts(rows, *shape, kind, spec.gate, spec.alternating)

    def _linear(
        self, kind: WeightFormat, outputs: int, gate: Gate | None = None, *, biased: bool = False
    ) -> Case:
        outputs = self._effort.outputs(outputs)
        return matrices.linear(self._rows, outputs, self._hidden, kind, gate, biased)

    def _add_linear(self, kind: WeightFormat, inputs: int, biased: bool = False) -> Case:
        outputs = self._effort.outputs(self._hidden)
        return matrices.add_linear(self._rows, outputs, inputs, kind, biased)
