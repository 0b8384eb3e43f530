"""What a layer is made of: a list of blocks, each a mixer or an MLP.

Tensor names are relative to the layer. Each kind of block has its class in worker/layers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from paceline.kernels.interface.constants import LANES, most_split_rows
from paceline.kernels.interface.formats import CAUSAL, SILU, AttentionMask, Gate
from paceline.worker.config.caches import CacheSpec, KvSpec, StateSpec
from paceline.worker.config.rope import RopeSpec
from paceline.worker.config.stored.format import WeightPlan


class WeightBytes(NamedTuple):
    """The memory of some weights."""

    on_each: float  # Every rank holds these.
    shared_out: float = 0.0  # The ranks hold one copy of these between them.


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """Describes one block, well enough to size it without loading it."""

    norm: str  # The block reads the residual through the norm of this name.
    norm_after: str = ""  # Its result passes through this one, if it is named.

    @property
    @abstractmethod
    def module(self) -> str:
        """Gives the name under which its tensors lie."""

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """Lists all that it keeps between steps."""
        return ()

    @property
    def reach(self) -> int:
        """Its pairs of multiplies for each row and each earlier position, however far back."""
        return 0

    @abstractmethod
    def weight_count(self, hidden: int) -> int:
        """Counts its weights, but for norms, biases and routers, which are small."""

    def active_weight_count(self, hidden: int) -> int:
        """Counts the weights that one row meets."""
        return self.weight_count(hidden)

    def weight_bytes(self, hidden: int, formats: WeightPlan, layer: int | str) -> WeightBytes:
        """Sizes its weights in a layer that has this index or prefix."""
        held = formats.of_part(layer, self.module)
        return WeightBytes(self.weight_count(hidden) * held.bytes_per_weight)

    @abstractmethod
    def work_bytes(self, hidden: int, own_rows: int, all_rows: int) -> int:
        """Estimates the most that a GPU holds while it runs so many rows through the block."""


@dataclass(frozen=True, kw_only=True)
class MixerSpec(BlockSpec):
    """A block in which a row reads its sequence's earlier positions."""

    norm: str = "input_layernorm"


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    """A block that treats each row alone."""

    norm: str = "post_attention_layernorm"


@dataclass(frozen=True)
class LayerSpec:
    """Lists blocks in the order in which they add to the residual."""

    blocks: tuple[BlockSpec, ...]
    scalar: str = ""  # If it is named, this tensor then scales the residual.

    @classmethod
    def of(cls, *blocks: BlockSpec, scalar: str = "") -> Self:
        return cls(blocks, scalar)

    @property
    def mixers(self) -> list[MixerSpec]:
        return [block for block in self.blocks if isinstance(block, MixerSpec)]

    @property
    def mlps(self) -> list[MlpSpec]:
        return [block for block in self.blocks if isinstance(block, MlpSpec)]


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    """Grouped-query attention."""

    module = "self_attn"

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
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def query_outputs(self) -> int:
        """The rows of the queries' matrix, which holds any gates too."""
        return self.heads * self.head_size * (2 if self.gated else 1)

    @property
    def reach(self) -> int:
        return 0 if self.mask.window else self.heads * (self.head_size + self.cache.value_size) // 2

    def weight_count(self, hidden: int) -> int:
        keyed = self.query_outputs + self.kv_heads * self.head_size
        values = self.cache.value_size
        return ((keyed + self.kv_heads * values) * self.joined_rows + self.heads * values) * hidden

    def work_bytes(self, hidden: int, own_rows: int, all_rows: int) -> int:
        lanes = 0 if self.mask.window else _lane_floats(own_rows, self.heads, self.cache.value_size)
        return 4 * (own_rows * self.weight_count(1) + lanes)


@dataclass(frozen=True)
class LatentSpec(MixerSpec):
    """Attention whose heads' keys and values all follow from one latent for each position."""

    module = "self_attn"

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
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def reach(self) -> int:
        return self.heads * (self.cache.head_size + self.latent_size) // 2

    @property
    def _expansion_count(self) -> int:
        """The weights from latents to heads, which no checkpoint's format narrows."""
        return self.heads * (self.plain_size + self.value_size) * self.latent_size

    def weight_count(self, hidden: int) -> int:
        queries = self.heads * (self.plain_size + self.rotated_size) * (self.query_rank or hidden)
        outer = self.query_rank + self.cache.head_size + self.heads * self.value_size
        return queries + outer * hidden + self._expansion_count

    def weight_bytes(self, hidden: int, formats: WeightPlan, layer: int | str) -> WeightBytes:
        wide, held = self._expansion_count, formats.of_part(layer, self.module)
        narrow_bytes = (self.weight_count(hidden) - wide) * held.bytes_per_weight
        return WeightBytes(narrow_bytes + wide * formats.of_tables.bytes_per_weight)

    def work_bytes(self, hidden: int, own_rows: int, all_rows: int) -> int:
        size = self.cache.head_size
        head = 6 * (size + self.plain_size) + 2 * self.value_size
        return own_rows * self.heads * head + 4 * _lane_floats(own_rows, self.heads, size)


@dataclass(frozen=True)
class GatedDeltaSpec(MixerSpec):
    """A short convolution, then a recurrence by the gated delta rule."""

    module = "linear_attn"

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

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    def weight_count(self, hidden: int) -> int:
        return (self.channels + 2 * self.value_heads * self.value_size) * hidden

    def work_bytes(self, hidden: int, own_rows: int, all_rows: int) -> int:
        return 4 * own_rows * (self.channels + self.weight_count(1))


@dataclass(frozen=True)
class DenseSpec(MlpSpec):
    """One gated MLP, which every rank holds whole."""

    inner_size: int
    prefix: str = "mlp."
    output_gate: str = ""  # a matrix of one row, whose sigmoid scales the result
    gate: Gate = SILU

    @property
    def module(self) -> str:
        return self.prefix.removesuffix(".")

    def weight_count(self, hidden: int) -> int:
        return 3 * self.inner_size * hidden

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
class ExpertsSpec(MlpSpec):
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
    # gpt-oss stacks gates and ups in turn, with biases, and in 16 bits it puts the inputs first.
    alternating: bool = False

    @property
    def module(self) -> str:
        return self.separate[0].partition(".{}")[0]

    def weight_count(self, hidden: int) -> int:
        return self._count_with_shared(self.experts, hidden)

    def active_weight_count(self, hidden: int) -> int:
        return self._count_with_shared(self.routing.top_k, hidden)

    def weight_bytes(self, hidden: int, formats: WeightPlan, layer: int | str) -> WeightBytes:
        held = formats.of_experts(layer, self.module)
        routed = self.experts * 3 * self.inner_size * hidden * held.bytes_per_weight
        shared = self.shared.weight_bytes(hidden, formats, layer).on_each if self.shared else 0.0
        return WeightBytes(on_each=shared, shared_out=routed)

    def work_bytes(self, hidden: int, own_rows: int, all_rows: int) -> int:
        """It holds each choice's output in fp32, and each row's sums in int64."""
        return all_rows * (self.routing.top_k * (4 * hidden + 2 * self.inner_size) + 10 * hidden)

    def _count_with_shared(self, experts: int, hidden: int) -> int:
        shared = self.shared.weight_count(hidden) if self.shared else 0
        return experts * 3 * self.inner_size * hidden + shared


@dataclass(frozen=True)
class ParallelExpertsSpec(ExpertsSpec):
    """Gemma 4's experts, which run beside the shared one and have norms of their own."""

    norm: str = field(default="pre_feedforward_layernorm", kw_only=True)


def _lane_floats(rows: int, heads: int, size: int) -> int:
    return min(rows, most_split_rows(heads, size)) * LANES * heads * (size + 4)
