"""The keys of config.json that the families share.

A setting that would change the arithmetic, and that the layers lack, admits one value only.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from paceline.kernels.interface.sizes import MAX_TOP_K
from paceline.worker.spec.model import DenseMlp, ExpertMlp, ModelConfig
from paceline.worker.spec.rope import Rope


class BlockFp8(BaseModel):
    """The one kind of quantised checkpoint that loads. Each tensor's type says if it is FP8."""

    quant_method: Literal["fp8"]
    weight_block_size: tuple[Literal[128], Literal[128]]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"

    @model_validator(mode="wrap")
    @classmethod
    def _name_the_kind(cls, raw: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(raw)
        except ValidationError:
            known = raw if isinstance(raw, dict) else {}
            kind = ", ".join(
                f"{key} {known[key]!r:.40}" for key in cls.model_fields if key in known
            )
            raise ValueError(
                f"only FP8 in E4M3 blocks of 128 by 128 loads, not {kind or 'this'}"
            ) from None


class DecoderSettings(BaseModel):
    rope_defaults: ClassVar[Mapping[str, float]] = {}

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
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    use_sliding_window: Literal[False] = False
    sliding_window: None = None
    quantization_config: BlockFp8 | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Transformers 4 spelled RoPE as rope_theta and rope_scaling, 5 as rope_parameters."""
        if raw.get("use_sliding_window") is False:
            raw = {**raw, "sliding_window": None}
        nested = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        if not isinstance(nested, Mapping):
            return {**raw, "rope_parameters": nested}
        rope: dict[str, Any] = {"rope_theta": 1e4, "partial_rotary_factor": 1, **cls.rope_defaults}
        # A user may have added rope_scaling beside rope_parameters, which still holds the theta.
        for source in (raw.get("rope_parameters"), raw):
            if isinstance(source, Mapping):
                rope |= {key: source[key] for key in rope if source.get(key)}
        rope["original_max_position_embeddings"] = raw.get("max_position_embeddings", 2048)
        rope |= {key: value for key, value in nested.items() if value is not None}
        if "type" in rope:
            rope.setdefault("rope_type", rope.pop("type"))
        return {**raw, "rope_parameters": rope}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.head_size % 16:
            raise ValueError(f"the head size, {self.head_size}, is not a multiple of 16")
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def decoder(self, mlp: DenseMlp | ExpertMlp, **differences: Any) -> ModelConfig:
        rope, context = self.rope_parameters, self.max_position_embeddings
        if rope.rope_type == "yarn":  # users add it to a config, and leave the rest alone
            context = max(context, int(rope.original_max_position_embeddings * rope.factor))
        config = ModelConfig(
            vocab_size=self.vocab_size,
            context=context,
            layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_size,
            norm_epsilon=self.rms_norm_eps,
            rope_frequencies=rope.frequencies(self.head_size),
            rope_amplitude=rope.amplitude,
            tied_head=self.tie_word_embeddings,
            mlp=mlp,
            attention_scale=self.head_size**-0.5,
            fp8=self.quantization_config is not None,
        )
        return replace(config, **differences)

    def describe(self) -> ModelConfig:
        raise NotImplementedError


class MoeSettings(DecoderSettings):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: int = Field(ge=1, le=MAX_TOP_K)

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than the number of experts")
        return self

    def experts(self, **differences: Any) -> ExpertMlp:
        usual = ExpertMlp(self.intermediate_size, self.num_experts, self.num_experts_per_tok)
        return replace(usual, **differences)
