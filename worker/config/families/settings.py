"""The keys of config.json that the families share, and those that a family must not ignore.

A setting that would change the arithmetic, and that the blocks lack, admits one value only. A
config.json also has keys for training, generation and other senses, so an unknown key cannot be
refused. Keys that change the arithmetic in some other family or engine can: the tables here list
each with its idle values, and a family that does not declare one refuses any other value.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from paceline.common.errors import StartupError
from paceline.kernels.interface.constants import MAX_TOP_K
from paceline.worker.config.layers import AttentionSpec, ExpertsSpec, LayerSpec, RoutingSpec
from paceline.worker.config.model import ModelSpec
from paceline.worker.config.rope import Rope
from paceline.worker.config.stored.format import WeightPlan
from paceline.worker.config.stored.registry import QuantizationConfig

_MINIMAX_RESIDUALS = [
    f"layernorm_{part}_{factor}"
    for part in ("full_attention", "linear_attention", "mlp")
    for factor in ("alpha", "beta")
]
_FACTORS = (
    *_MINIMAX_RESIDUALS,
    "attention_value_scale",
    "embedding_multiplier",
    "logit_scale",
    "logits_scaling",
    "residual_multiplier",
    "rotary_pct",
)
_ADDITIONS = (
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "index_topk",
    "llama_4_scaling",
    "no_rope_layers",
    "per_layer_config",
    "postnorm",
    "query_pre_attn_scalar",
    "swa_rope_theta",
    "swiglu_limit",
    "use_bidirectional_attention",
)

# Null is always idle too.
_OF_ANY_MODEL: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(_FACTORS, (1,)),
    **dict.fromkeys(_ADDITIONS, (False, [], {})),
    "hidden_activation": ("silu",),
    "is_causal": (True,),
}
_OF_EXPERTS: Mapping[str, tuple[object, ...]] = {
    "n_group": (0, 1),
    "norm_topk_prob": (True,),
    "routed_scaling_factor": (1,),
    "scoring_func": ("softmax",),
    "topk_method": ("greedy",),
}
# A drafter's config often keeps its target's keys, which its own layers never read.
OF_DRAFTERS: Mapping[str, tuple[object, ...]] = {
    "attention_value_scale": (1,),
    "logit_scale": (1,),
    "parallel_drafting": (False,),
}


def _refuse_foreign_keys(
    raw: Mapping[str, Any], idle: Mapping[str, tuple[object, ...]], declared: Container[str]
) -> None:
    for key, values in idle.items():
        if key not in declared and raw.get(key) not in (None, *values):
            raise ValueError(f"{key} = {raw[key]!r:.80} (this family's layers cannot apply it)")


@contextmanager
def naming_the_setting() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        setting = ".".join(map(str, first["loc"]))
        if setting and first["type"] != "missing":
            setting += f" = {first['input']!r:.80}"
        cause = first["msg"].removeprefix("Value error, ")
        cause = f"{setting} ({cause})" if setting else cause
        raise StartupError(f"unsupported config.json: {cause}") from None
    except ValueError as error:
        raise StartupError(f"unsupported config.json: {error}") from None


def _only(usual: object) -> AfterValidator:
    """Admits one value for a key, which a few families widen by declaring it again."""

    def check(value: object) -> object:
        if value != usual:
            raise ValueError(f"this family takes only {usual}")
        return value

    return AfterValidator(check)


def _all_full(kinds: Sequence[str] | None) -> Sequence[str] | None:
    if any(kind != "full_attention" for kind in kinds or ()):
        raise ValueError("this family has only full_attention")
    return kinds


class _DualChunk(BaseModel):
    """Qwen's way to a million tokens. Within both of these lengths it is plain attention."""

    chunk_size: PositiveInt
    original_max_position_embeddings: PositiveInt | None = None

    @property
    def plain_context(self) -> int:
        return min(self.chunk_size, self.original_max_position_embeddings or self.chunk_size)


def _implied_rope(raw: Mapping[str, Any], rope: object) -> dict[str, Any]:
    """Returns what transformers takes from outside the RoPE's own keys, where that matters."""
    if not isinstance(rope, Mapping) or rope.get("rope_type") not in ("llama3", "yarn"):
        return {}
    key, context = "original_max_position_embeddings", raw.get("max_position_embeddings", 2048)
    implied = {key: (original := raw.get(key) or rope[key])}
    if rope["rope_type"] == "yarn" and "factor" not in rope:
        with suppress(TypeError, ZeroDivisionError):  # Those keys are then refused by name.
            implied["factor"] = context / original
    return {name: value for name, value in implied.items() if value != rope.get(name, 1)}


class DecoderSettings(BaseModel):
    """A family is a subclass, which says what each of its layers is."""

    rope_defaults: ClassVar[Mapping[str, float]] = {}
    idle_values: ClassVar[Mapping[str, tuple[object, ...]]] = _OF_ANY_MODEL

    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Annotated[bool, _only(False)] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    use_sliding_window: Literal[False] = False
    sliding_window: Annotated[int | None, _only(None)] = None
    layer_types: Annotated[Sequence[str] | None, AfterValidator(_all_full)] = None
    dual_chunk_attention_config: _DualChunk | None = None
    quantization_config: QuantizationConfig = None
    corrected_keys: tuple[str, ...] = ()  # as in ModelSpec; the validators fill it

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        _refuse_foreign_keys(raw, cls.idle_values, cls.declared_keys())
        if raw.get("use_sliding_window") is False:
            raw = {**raw, "sliding_window": None}
        rope = cls.whole_rope(raw)
        if isinstance(rope, dict) and (implied := _implied_rope(raw, rope)):
            rope |= implied
            raw = {**raw, "corrected_keys": (*raw.get("corrected_keys", ()), *implied)}
        return {**raw, "rope_parameters": rope}

    @classmethod
    def declared_keys(cls) -> set[str]:
        """Lists the family's keys as config.json spells them."""
        spellings = (field.validation_alias or name for name, field in cls.model_fields.items())
        choices = (each.choices if isinstance(each, AliasChoices) else [each] for each in spellings)
        return {str(key) for keys in choices for key in keys}

    @classmethod
    def whole_rope(cls, raw: Mapping[str, Any]) -> object:
        """Transformers 4 spelled RoPE as rope_theta and rope_scaling, 5 as rope_parameters."""
        nested = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        if not isinstance(nested, Mapping):
            return nested
        rope: dict[str, Any] = {"rope_theta": 1e4, "partial_rotary_factor": 1, **cls.rope_defaults}
        # A user may have added rope_scaling beside rope_parameters, which still holds the theta.
        for source in (raw.get("rope_parameters"), raw):
            if isinstance(source, Mapping):
                rope |= {key: source[key] for key in rope if source.get(key)}
        rope["original_max_position_embeddings"] = raw.get("max_position_embeddings", 2048)
        rope |= {key: value for key, value in nested.items() if value is not None}
        rope.setdefault("rope_type", rope.pop("type", "default"))
        return rope

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def layer(self, index: int) -> LayerSpec:
        """Lists the blocks of one layer."""
        raise NotImplementedError

    def attention(self, **differences: Any) -> AttentionSpec:
        """Describes the usual attention, with the family's differences."""
        heads, size = self.num_attention_heads, self.head_size
        rope = self.rope_parameters.describe(size)
        usual = AttentionSpec(heads, self.num_key_value_heads or heads, size, size**-0.5, rope)
        return replace(usual, **differences)

    def describe(self) -> ModelSpec:
        rope, context = self.rope_parameters, self.max_position_embeddings
        if rope.rope_type == "yarn":  # Users add it to a config, and leave the rest alone.
            context = max(context, int(rope.original_max_position_embeddings * rope.factor))
        reason = ""
        if (chunks := self.dual_chunk_attention_config) and chunks.plain_context < context:
            context = chunks.plain_context
            reason = "beyond that it needs dual_chunk_attention_config, which is not supported"
        return ModelSpec(
            vocab_size=self.vocab_size,
            context=context,
            hidden_size=self.hidden_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            weights=WeightPlan(self.quantization_config),
            tied_head=self.tie_word_embeddings,
            norm_epsilon=self.rms_norm_eps,
            context_reason=reason,
            corrected_keys=self.corrected_keys,
        )


class MoeSettings(DecoderSettings):
    """Adds the keys of a family that has experts."""

    idle_values: ClassVar[Mapping[str, tuple[object, ...]]] = {**_OF_ANY_MODEL, **_OF_EXPERTS}

    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: int = Field(ge=1, le=MAX_TOP_K)

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than the number of experts")
        return self

    def routing(self, **differences: Any) -> RoutingSpec:
        return RoutingSpec(self.num_experts_per_tok, **differences)

    def experts(self, routing: RoutingSpec, **differences: Any) -> ExpertsSpec:
        usual = ExpertsSpec(self.intermediate_size, self.num_experts, routing)
        return replace(usual, **differences)
