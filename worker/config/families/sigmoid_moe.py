"""The families that route by sigmoids, as DeepSeek-V3 does: GLM-4.5 to 4.7, Hy3 and MiniMax-M2.

Those that also have latent attention are in deepseek_v3.py.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from paceline.kernels.interface.constants import MAX_GROUPS
from paceline.worker.config.families.settings import MoeSettings
from paceline.worker.config.layers import (
    AttentionSpec,
    DenseSpec,
    ExpertsSpec,
    LayerSpec,
    MixerSpec,
    RoutingSpec,
)
from paceline.worker.config.model import ModelSpec, MtpHead

_MOE = "block_sparse_moe"


class SigmoidMoeSettings(MoeSettings):
    """The first layers are dense. The rest route by sigmoids, and have an ungated shared expert."""

    shared_prefix: ClassVar[str] = "mlp.shared_experts."
    mtp_norm: ClassVar[str] = "shared_head.norm"

    rms_norm_eps: PositiveFloat = 1e-5
    moe_intermediate_size: PositiveInt
    n_shared_experts: NonNegativeInt | None = Field(
        default=1, validation_alias=AliasChoices("n_shared_experts", "num_shared_experts")
    )
    first_k_dense_replace: NonNegativeInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    n_group: int = Field(default=1, ge=1, le=MAX_GROUPS)
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat | None = None
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    num_nextn_predict_layers: NonNegativeInt = Field(
        default=1, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        size, rest = divmod(self.num_experts, self.n_group)
        if rest or (size < 2 and self.n_group > 1):
            raise ValueError("n_group must cut the experts into equal groups of two or more")
        if not self.num_experts_per_tok <= self.topk_group * size <= self.num_experts:
            raise ValueError("topk_group must be at most n_group, and hold num_experts_per_tok")
        if self.mlp_layer_types and len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError("mlp_layer_types must name every layer")
        return self

    def mixer(self, index: int) -> MixerSpec:
        raise NotImplementedError

    def layer(self, index: int) -> LayerSpec:
        kinds = self.mlp_layer_types
        is_dense = kinds[index] == "dense" if kinds else index < self.first_k_dense_replace
        mlp = DenseSpec(self.intermediate_size) if is_dense else self._sparse()
        return LayerSpec.of(self.mixer(index), mlp)

    def routing(self, **differences: Any) -> RoutingSpec:
        usual = super().routing(
            renormalise=self.norm_topk_prob,
            choice_bias="mlp.gate.e_score_correction_bias",
            groups=self.n_group,
            kept_groups=self.topk_group,
            scale=self.routed_scaling_factor or 1.0,
        )
        return replace(usual, **differences)

    def describe(self) -> ModelSpec:
        """MTP layers are numbered on from the model's own. Only the first is used."""
        first, count = self.num_hidden_layers, self.num_nextn_predict_layers
        if not count:
            return super().describe()
        prefixes = tuple(f"model.layers.{first + index}." for index in range(count))
        head = MtpHead(
            LayerSpec.of(self.mixer(first), self._sparse()),
            prefix=prefixes[0],
            layer_prefix="",
            token_norm="enorm",
            hidden_norm="hnorm",
            join="eh_proj",
            norm=self.mtp_norm,
            copies=("embed_tokens.", "shared_head.head.", "shared_head.weight"),
        )
        return replace(super().describe(), mtp=head, unused=prefixes)

    def _sparse(self) -> ExpertsSpec:
        size, count = self.moe_intermediate_size, self.n_shared_experts
        shared = DenseSpec(count * size, self.shared_prefix) if count else None
        return self.experts(self.routing(), inner_size=size, shared=shared)


class Glm4Moe(SigmoidMoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"partial_rotary_factor": 0.5}
    attention_bias: bool = False
    use_qk_norm: bool = False

    def mixer(self, index: int) -> AttentionSpec:
        norm = "each head" if self.use_qk_norm else "none"
        return self.attention(qkv_bias=self.attention_bias, qk_norm=norm)


class Hy3(SigmoidMoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"rope_theta": 11158840.0}
    shared_prefix = "mlp.shared_mlp."
    mtp_norm = "final_layernorm"

    head_dim: PositiveInt = 128
    norm_topk_prob: bool = Field(default=True, validation_alias="route_norm")
    routed_scaling_factor: PositiveFloat = Field(
        default=2.826, validation_alias="router_scaling_factor"
    )
    qk_norm: Literal[True] = True
    moe_router_use_sigmoid: Literal[True] = True
    moe_router_enable_expert_bias: Literal[True] = True

    def mixer(self, index: int) -> AttentionSpec:
        return self.attention(qk_norm="each head")

    def routing(self, **differences: Any) -> RoutingSpec:
        return super().routing(names=("mlp.router.gate.weight",), choice_bias="mlp.expert_bias")


class MiniMaxM2(MoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"rope_theta": 5e6}
    head_dim: PositiveInt = 128
    attn_type_list: list[Literal[1]] | None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0

    @model_validator(mode="before")
    @classmethod
    def _read_rotary_dim(cls, raw: dict[str, Any]) -> dict[str, Any]:
        rotated, size = raw.get("rotary_dim"), raw.get("head_dim") or 128
        if isinstance(rotated, int) and isinstance(size, int):
            return {"partial_rotary_factor": rotated / size, **raw}
        return raw

    def layer(self, index: int) -> LayerSpec:
        routing = self.routing(
            names=(f"{_MOE}.gate.weight",), choice_bias=f"{_MOE}.e_score_correction_bias"
        )
        separate = tuple(f"{_MOE}.experts.{{}}.w{part}.weight" for part in (1, 3, 2))
        experts = self.experts(routing, separate=separate)
        return LayerSpec.of(self.attention(qk_norm="all heads"), experts)
