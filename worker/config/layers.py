"""What a layer is made of: a mixer, then an MLP. Tensor names are relative to the layer.

`weight_count` leaves out norms, biases and routing matrices, which are small. `work_bytes` is
roughly the most that a GPU holds while it runs some rows through one. A mixer's `reach` is its
pairs of multiplies for each row and each earlier position, however far back.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from paceline.kernels.interface.constants import LANES, most_split_rows
from paceline.kernels.interface.formats import CAUSAL, SILU, AttentionMask, Gate
from paceline.worker.config.caches import KvSpec, StateSpec
from paceline.worker.config.rope import RopeSpec


def _lane_floats(rows: int, heads: int, size: int) -> int:
    return min(rows, most_split_rows(heads, size)) * LANES * heads * (size + 4)


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention."""

    module: ClassVar[str] = "self_attn"

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: RopeSpec
    mask: AttentionMask = CAUSAL
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["none", "each head", "all heads"] = "none"
    sinks: str = ""  # the name of one more logit for each head
    value_size: int = 0  # if it is not the head size
    value_scale: float = 1.0
    values_from: Literal["v", "k"] = "v"  # whose projection
    norms_values: bool = False  # each head, with no weight
    gated: bool = False  # each query head has a gate on its output
    takes_context: bool = False  # it also caches rows that have no queries
    joined_rows: int = 1  # its input is so many hidden states, side by side
    spare_blocks: int = 0  # as in KvSpec

    def __post_init__(self) -> None:
        if self.head_size % 16:
            raise ValueError(f"the head size, {self.head_size}, is not a multiple of 16")
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")

    @property
    def cache(self) -> KvSpec:
        sizes = self.kv_heads, self.head_size, self.value_size or self.head_size
        return KvSpec(*sizes, self.mask.window, self.spare_blocks)

    @property
    def reach(self) -> int:
        return 0 if self.mask.window else self.heads * (self.head_size + self.cache.value_size) // 2

    def weight_count(self, hidden: int) -> int:
        keyed = ((1 + self.gated) * self.heads + self.kv_heads) * self.head_size
        values = self.cache.value_size
        return ((keyed + self.kv_heads * values) * self.joined_rows + self.heads * values) * hidden

    def work_bytes(self, rows: int) -> int:
        lanes = _lane_floats(rows, self.heads, self.cache.value_size)
        return 4 * (rows * self.weight_count(1) + lanes * (not self.mask.window))


@dataclass(frozen=True)
class LatentSpec:
    """Attention whose heads' keys and values all follow from one latent for each position."""

    module: ClassVar[str] = "self_attn"

    heads: int
    query_rank: int  # if not 0, queries pass through so many values, and a norm
    latent_size: int
    plain_size: int  # of a head's query and key, before the part that is rotated
    value_size: int
    scale: float
    rope: RopeSpec
    rotates_neighbours: bool
    mask: AttentionMask = CAUSAL

    @property
    def rotated_size(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def cache(self) -> KvSpec:
        return KvSpec(1, self.latent_size + self.rotated_size, 0)

    @property
    def reach(self) -> int:
        return self.heads * (self.cache.head_size + self.latent_size) // 2

    @property
    def expansion_count(self) -> int:
        """The weights from latents to heads, which no checkpoint's format narrows."""
        return self.heads * (self.plain_size + self.value_size) * self.latent_size

    def weight_count(self, hidden: int) -> int:
        queries = self.heads * (self.plain_size + self.rotated_size) * (self.query_rank or hidden)
        outer = self.query_rank + self.cache.head_size + self.heads * self.value_size
        return queries + outer * hidden + self.expansion_count

    def work_bytes(self, rows: int) -> int:
        size = self.cache.head_size
        head = 6 * (size + self.plain_size) + 2 * self.value_size
        return rows * self.heads * head + 4 * _lane_floats(rows, self.heads, size)


@dataclass(frozen=True)
class GatedDeltaSpec:
    """A short convolution, then a recurrence by the gated delta rule."""

    module: ClassVar[str] = "linear_attn"
    reach: ClassVar[int] = 0

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_kernel_size: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def cache(self) -> StateSpec:
        state = self.value_heads, self.key_size, self.value_size
        return StateSpec(state, self.channels + 2 * self.value_heads, self.conv_kernel_size)

    def weight_count(self, hidden: int) -> int:
        return (self.channels + 2 * self.value_heads * self.value_size) * hidden

    def work_bytes(self, rows: int) -> int:
        return 4 * rows * (self.channels + self.weight_count(1))


@dataclass(frozen=True)
class DenseSpec:
    """One gated MLP, which every rank holds whole."""

    inner_size: int
    prefix: str = "mlp."
    output_gate: str = ""  # a matrix of one row, whose sigmoid scales the result
    gate: Gate = SILU

    @property
    def module(self) -> str:
        return self.prefix.removesuffix(".")

    def weight_count(self, hidden: int, ranks: int) -> int:
        """Over all the ranks."""
        return ranks * 3 * self.inner_size * hidden

    def work_bytes(self, hidden: int, own_rows: int, all_rows: int) -> int:
        return 2 * own_rows * self.inner_size


@dataclass(frozen=True)
class RoutingSpec:
    """How a row chooses its experts, and weighs them."""

    top_k: int
    renormalise: bool = True  # the chosen experts' weights sum to 1
    names: tuple[str, ...] = ("mlp.gate.weight",)  # that its matrix may have
    bias: str = ""  # of that matrix
    # These are as in Router, where a choice bias makes it route by sigmoids.
    choice_bias: str = ""
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0
    expert_scales: str = ""


@dataclass(frozen=True)
class ExpertsSpec:
    """Experts spread over the ranks. On disk they are stacked in two tensors, or each has three."""

    inner_size: int
    experts: int
    routing: RoutingSpec
    shared: DenseSpec | None = None  # an expert that every row uses
    stacked: tuple[str, str] = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    separate: tuple[str, ...] = tuple(
        f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down")
    )
    gate: Gate = SILU
    # As gpt-oss stacks them: gates and ups in turn, with biases, and in 16 bits with inputs first.
    alternating: bool = False

    @property
    def module(self) -> str:
        return self.separate[0].partition(".{}")[0]

    def weight_count(self, hidden: int, ranks: int) -> int:
        """Over all the ranks."""
        shared = self.shared.weight_count(hidden, ranks) if self.shared else 0
        return self.experts * 3 * self.inner_size * hidden + shared

    def work_bytes(self, hidden: int, own_rows: int, all_rows: int) -> int:
        """Each choice's output in fp32, and each row's sums in int64."""
        return all_rows * (self.routing.top_k * (4 * hidden + 2 * self.inner_size) + 10 * hidden)


MixerSpec = AttentionSpec | LatentSpec | GatedDeltaSpec


@dataclass(frozen=True)
class LayerSpec:
    """In a sandwich, each part has a norm after it too."""

    mixer: MixerSpec
    mlp: DenseSpec | ExpertsSpec
    norms: Literal["before", "sandwich"] = "before"
