"""A model's description, the same for every family."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from paceline.kernels.interface.formats import WeightFormat
from paceline.worker.config.caches import CacheSpec
from paceline.worker.config.layers import BlockSpec, ExpertsSpec, LayerSpec, WeightBytes
from paceline.worker.config.stored.format import WeightPlan


@dataclass(frozen=True)
class MtpHead:
    """The multi-token prediction layer that a checkpoint may hold. Names follow its prefix."""

    layer: LayerSpec
    prefix: str = "mtp."
    layer_prefix: str = "layers.0."
    token_norm: str = "pre_fc_norm_embedding"
    hidden_norm: str = "pre_fc_norm_hidden"
    join: str = "fc"
    norm: str = "norm"
    copies: tuple[str, ...] = ()  # of the target's tables, which serve in their place

    def weight(self, module: str) -> str:
        return f"{self.prefix}{module}.weight"


@dataclass(frozen=True)
class ModelSpec:
    """Describes a decoder: an embedding, layers, a final norm and a head."""

    vocab_size: int
    context: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    weights: WeightPlan
    tied_head: bool
    norm_epsilon: float
    norm_offset: float = 0.0  # added to every norm's stored weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # if not 0, a tanh keeps logits within it
    mtp: MtpHead | None = None
    # A speech model's vocabulary is all its codebooks' codes, and it reads text too.
    codebooks: int = 0
    text_vocab_size: int = 0
    unused: tuple[str, ...] = ()  # prefixes of tensors that text generation has no use for
    context_reason: str = ""  # why the context is shorter than config.json says
    # These keys enter the fingerprint, since an earlier reading of them gave other bits.
    corrected_keys: tuple[str, ...] = field(default=(), compare=False)
    layer_prefix: str = ""  # of its one layer's tensors, if that is not in the numbered stack

    @property
    def ids_per_token(self) -> int:
        return self.codebooks or 1

    @property
    def blocks(self) -> list[BlockSpec]:
        """Lists all the layers' blocks, in order."""
        return [block for layer in self.layers for block in layer.blocks]

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(cache for block in self.blocks for cache in block.caches)

    @property
    def experts(self) -> int:
        """The number of routed experts in each layer that has any."""
        return next((each.experts for each in self.blocks if isinstance(each, ExpertsSpec)), 0)

    @property
    def ways_to_fit(self) -> str:
        """Advice for when a GPU is too small. Only experts are shared out among the ranks."""
        ways = ["raise --ranks"] if self.experts else []
        ways.append("raise --gpu-memory-utilization")
        if not self.weights.of_layers.group:
            ways.append("pass --quantization int8")
        return ", ".join([*ways, "or use larger GPUs"])

    def rounded(self, rounding: WeightFormat | None) -> "ModelSpec":
        """Returns the model as --quantization makes it."""
        return replace(self, weights=replace(self.weights, rounding=rounding))

    @property
    def table_bytes(self) -> int:
        """The size of the embedding, or of a whole head."""
        return int(self.vocab_size * self.hidden_size * self.weights.of_tables.bytes_per_weight)

    def weight_bytes(self, ranks: int) -> int:
        """Estimates all the ranks' weights: one copy of the experts and head, `ranks` of the rest.

        Each rank counts as the one with the most experts, since that one must fit too.
        """
        heads = 0 if self.tied_head and ranks == 1 else 1
        tables = self.vocab_size * (ranks + heads)
        tables += ranks * self.text_vocab_size
        on_each, shared_out = self._layer_bytes
        if experts := self.experts:
            shared_out *= (experts + -experts % ranks) / experts
        table_bytes = self.hidden_size * tables * self.weights.of_tables.bytes_per_weight
        return int(shared_out + ranks * on_each + table_bytes)

    @cached_property
    def _layer_bytes(self) -> WeightBytes:
        sizes = [
            block.weight_bytes(self.hidden_size, self.weights, self.layer_prefix or index)
            for index, layer in enumerate(self.layers)
            for block in layer.blocks
        ]
        return WeightBytes(
            on_each=sum(each.on_each for each in sizes),
            shared_out=sum(each.shared_out for each in sizes),
        )
