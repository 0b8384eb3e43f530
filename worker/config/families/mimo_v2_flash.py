"""MiMo-V2-Flash, whose config is spelled in its authors' way or in that of transformers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from paceline.worker.config.families.sigmoid_moe import SigmoidMoeSettings
from paceline.worker.config.families.windows import FULL, SLIDING, WindowSettings
from paceline.worker.config.layers import AttentionSpec
from paceline.worker.config.model import ModelSpec
from paceline.worker.config.rope import Rope


class MimoV2Flash(WindowSettings, SigmoidMoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"partial_rotary_factor": 0.334}
    rms_norm_eps: PositiveFloat = Field(
        default=1e-5, validation_alias=AliasChoices("rms_norm_eps", "layernorm_epsilon")
    )
    head_dim: PositiveInt = 192
    v_head_dim: int = Field(default=128, gt=0, multiple_of=16)
    num_key_value_heads: PositiveInt
    swa_num_key_value_heads: PositiveInt | None = None
    sliding_rope: Rope
    swa_rope_theta: PositiveFloat | None = None
    attention_chunk_size: PositiveInt | None = None  # Its authors' code masks by the window alone.
    attention_value_scale: PositiveFloat | None = 0.707
    add_swa_attention_sink_bias: Literal[True] = True
    add_full_attention_sink_bias: Literal[False] = False
    n_shared_experts: Literal[0] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_the_authors_keys(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Transformers' own keys win, where a config has both."""
        thetas = {FULL: raw.get("rope_theta", 5e6), SLIDING: raw.get("swa_rope_theta", 1e4)}
        read: dict[str, Any] = {
            "rope_parameters": {k: {"rope_theta": v} for k, v in thetas.items()}
        }
        if isinstance(pattern := raw.get("hybrid_layer_pattern"), list):
            read["layer_types"] = [SLIDING if each else FULL for each in pattern]
        if isinstance(pattern := raw.get("moe_layer_freq"), list):
            read["mlp_layer_types"] = ["sparse" if each else "dense" for each in pattern]
        read |= raw | {"num_nextn_predict_layers": 0}  # Its MTP layers are of another kind.
        if isinstance(earlier := raw.get("sliding_window_size"), int):
            read["sliding_window"] = earlier + 1  # It leaves out the row's own position.
        for key in ("num_attention_heads", "head_dim", "v_head_dim"):
            if raw.get(f"swa_{key}", raw.get(key)) != raw.get(key):
                raise ValueError(f"swa_{key} differs from {key}")
        return cls.with_a_rope_for_each_type(read)

    def mixer(self, index: int) -> AttentionSpec:
        full = self.attention(
            value_size=self.v_head_dim, value_scale=self.attention_value_scale or 1.0
        )
        if not self.slides(index):
            return full
        kv_heads = self.swa_num_key_value_heads or 2 * self.num_key_value_heads
        rope, sinks = self.sliding_rope.describe(self.head_dim), "attention_sink_bias"
        return replace(full, kv_heads=kv_heads, rope=rope, mask=self.mask(index), sinks=sinks)

    def describe(self) -> ModelSpec:
        return replace(super().describe(), unused=("model.mtp.",))
