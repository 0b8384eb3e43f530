"""A model's description, the same for every family."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from paceline.kernels.interface.formats import WeightFormat
from paceline.worker.config.caches import CacheSpec
from paceline.worker.config.layers import DenseSpec, ExpertsSpec, LatentSpec, LayerSpec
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
    """An embedding, layers, a final norm and a head."""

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
    # Keys that 0.2.0 read into other bits. They keep the two readings' fingerprints apart.
    corrected_keys: tuple[str, ...] = field(default=(), compare=False)
    layer_prefix: str = ""  # of its one layer's tensors, if that is not in the numbered stack

    @property
    def ids_per_token(self) -> int:
        return self.codebooks or 1

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(layer.mixer.cache for layer in self.layers)

    @property
    def experts(self) -> int:
        """In each layer that has any."""
        mlps = (layer.mlp for layer in self.layers)
        return next((mlp.experts for mlp in mlps if isinstance(mlp, ExpertsSpec)), 0)

    @property
    def ways_to_fit(self) -> str:
        """Advice for when a GPU is too small. Only experts are shared out among the ranks."""
        ways = ["raise --ranks"] * bool(self.experts) + ["raise --gpu-memory-utilization"]
        ways += ["pass --quantization int8"] * (not self.weights.of_layers.group)
        return ", ".join([*ways, "or use larger GPUs"])

    def rounded(self, rounding: WeightFormat | None) -> "ModelSpec":
        """As --quantization makes it."""
        return replace(self, weights=replace(self.weights, rounding=rounding))

    @property
    def table_bytes(self) -> int:
        """Of the embedding, or of a whole head."""
        return int(self.vocab_size * self.hidden_size * self.weights.of_tables.bytes_per_weight)

    def weight_bytes(self, ranks: int) -> int:
        """Over all ranks, roughly: one copy of the experts and head, and `ranks` of the rest.

        Each rank counts as the one with the most experts, since that one must fit too.
        """
        tables = self.vocab_size * (ranks + (ranks > 1 or not self.tied_head))
        tables += ranks * self.text_vocab_size
        shared_out, on_each = self._layer_bytes
        if experts := self.experts:
            shared_out *= (experts + -experts % ranks) / experts
        table_bytes = self.hidden_size * tables * self.weights.of_tables.bytes_per_weight
        return int(shared_out + ranks * on_each + table_bytes)

    @cached_property
    def _layer_bytes(self) -> tuple[float, float]:
        """Of what the ranks share out, and of what each of them holds."""
        hidden, formats, shared_out, on_each = self.hidden_size, self.weights, 0.0, 0.0
        for index, layer in enumerate(self.layers):
            mixer, mlp = layer.mixer, layer.mlp
            wide = mixer.expansion_count if isinstance(mixer, LatentSpec) else 0
            name = self.layer_prefix or index
            kind = formats.of_part(name, mixer.module)
            on_each += (mixer.weight_count(hidden) - wide) * kind.bytes_per_weight
            on_each += wide * formats.of_tables.bytes_per_weight
            if isinstance(mlp, ExpertsSpec):
                kind = formats.of_experts(name, mlp.module)
                shared_out += mlp.weight_count(hidden, 0) * kind.bytes_per_weight
            if dense := mlp if isinstance(mlp, DenseSpec) else mlp.shared:
                kind = formats.of_part(name, dense.module)
                on_each += dense.weight_count(hidden, 1) * kind.bytes_per_weight
        return shared_out, on_each
