"""A model's description, the same for every family. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Literal

from paceline.kernels.interface.sizes import SCALE_GROUP

_EIGHT_BITS = 1 + 4 / SCALE_GROUP  # bytes a weight, with its share of a scale


@dataclass(frozen=True)
class DenseMlp:
    """Tensor names are relative to their layer."""

    inner_size: int
    gate: str = "mlp.gate_proj.weight"
    up: str = "mlp.up_proj.weight"
    down: str = "mlp.down_proj.weight"


@dataclass(frozen=True)
class ExpertMlp:
    """On disk, experts are stacked in two tensors, or each has three. Names are the layer's own."""

    inner_size: int
    experts: int
    top_k: int
    renormalise: bool = True  # the chosen experts' weights sum to 1
    routers: tuple[str, ...] = ("mlp.gate.weight",)
    stacked: tuple[str, str] = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    separate: tuple[str, ...] = tuple(
        f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down")
    )
    shared_size: int = 0  # of a gated expert that every row uses


@dataclass(frozen=True)
class Recurrent:
    """Gated delta layers, which take the place of attention in some layers."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def entry_shapes(self, max_drafts: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A layer's state, and its ring of inputs: enough to replay any verify."""
        ring = max_drafts + self.taps, self.channels + 2 * self.value_heads
        return (self.value_heads, self.key_size, self.value_size), ring


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    context: int
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    rope_amplitude: float
    tied_head: bool
    mlp: DenseMlp | ExpertMlp
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0  # added to every norm's stored weight
    qkv_bias: bool = False
    qk_norm: Literal["none", "each head", "all heads"] = "none"
    attention_gate: bool = False
    recurrent: Recurrent | None = None
    fp8: bool = False  # the checkpoint's projections are
    int8: bool = False  # its 16-bit matrices are to be rounded to it
    # A speech model's vocabulary is all its codebooks' codes, and it reads text too.
    codebooks: int = 0
    text_vocab_size: int = 0
    unused: tuple[str, ...] = ()  # prefixes of tensors that text generation has no use for

    @property
    def ids_per_token(self) -> int:
        return self.codebooks or 1

    @property
    def kv_bytes_per_token(self) -> int:
        layers = len(
            {*range(self.layers)}.difference(self.recurrent.layers if self.recurrent else ())
        )
        return layers * self.kv_heads * self.head_size * 2 * 2

    def state_bytes(self, max_drafts: int) -> int:
        """Of one sequence's recurrent state, or one snapshot."""
        if self.recurrent is None:
            return 0
        (heads, keys, values), (rows, width) = self.recurrent.entry_shapes(max_drafts)
        return 4 * len(self.recurrent.layers) * (heads * keys * values + rows * width)

    def weight_bytes(self, ranks: int) -> int:
        """Over all ranks, roughly: one copy of the experts and head, and `ranks` of the rest."""
        hidden, mlp = self.hidden_size, self.mlp
        mixers = [(2 + self.attention_gate) * self.heads + 2 * self.kv_heads] * self.layers
        mixers = [heads * self.head_size for heads in mixers]
        for layer in self.recurrent.layers if self.recurrent else ():
            assert self.recurrent
            values = self.recurrent.value_heads * self.recurrent.value_size
            mixers[layer] = self.recurrent.channels + 2 * values
        inner = ranks * mlp.inner_size
        if isinstance(mlp, ExpertMlp):
            inner = mlp.experts * mlp.inner_size + ranks * mlp.shared_size
        tables = self.vocab_size * (ranks + (ranks > 1 or not self.tied_head))
        tables += ranks * self.text_vocab_size
        layers = ranks * sum(mixers) + 3 * self.layers * inner
        return int(hidden * (self.layer_weight_bytes * layers + self.head_weight_bytes * tables))

    @property
    def layer_weight_bytes(self) -> float:
        return _EIGHT_BITS if self.fp8 or self.int8 else 2

    @property
    def head_weight_bytes(self) -> float:
        return _EIGHT_BITS if self.int8 else 2
