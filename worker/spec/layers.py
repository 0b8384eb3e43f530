"""What a layer is made of: a mixer, then an MLP. Tensor names are relative to the layer.

`weight_count` leaves out norms, biases and routing matrices, which are small. `work_bytes` is
roughly the most that a GPU holds while it runs some rows through one.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from paceline.kernels.interface.masks import CAUSAL, AttentionMask
from paceline.kernels.interface.sizes import LANES, MOST_SPLIT_ROWS
from paceline.worker.spec.caches import KvSpec, StateSpec
from paceline.worker.spec.rope import RopeSpec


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
    qk_norm: Literal["none", "each head", "all heads"] = "none"
    gated: bool = False  # each query head has a gate on its output
    takes_context: bool = False  # it also caches rows that have no queries
    joined_rows: int = 1  # its input is so many hidden states, side by side
    spare_blocks: int = 0  # as in KvSpec

    @property
    def cache(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_size, self.spare_blocks)

    def weight_count(self, hidden: int) -> int:
        projected = ((1 + self.gated) * self.heads + 2 * self.kv_heads) * self.joined_rows
        return (projected + self.heads) * self.head_size * hidden

    def work_bytes(self, rows: int) -> int:
        lanes = min(rows, MOST_SPLIT_ROWS) * LANES * self.heads * (self.head_size + 4)
        return 4 * (rows * self.weight_count(1) + lanes)


@dataclass(frozen=True)
class GatedDeltaSpec:
    """A short convolution, then a recurrence by the gated delta rule."""

    module: ClassVar[str] = "linear_attn"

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

    def weight_count(self, hidden: int, ranks: int) -> int:
        """Over all the ranks."""
        shared = self.shared.weight_count(hidden, ranks) if self.shared else 0
        return self.experts * 3 * self.inner_size * hidden + shared

    def work_bytes(self, hidden: int, own_rows: int, all_rows: int) -> int:
        """Each choice's output in fp32, and each row's sums in int64."""
        return all_rows * (self.routing.top_k * (4 * hidden + 2 * self.inner_size) + 10 * hidden)


@dataclass(frozen=True)
class LayerSpec:
    """One pre-norm layer."""

    mixer: AttentionSpec | GatedDeltaSpec
    mlp: DenseSpec | ExpertsSpec
