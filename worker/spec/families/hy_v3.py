from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from paceline.worker.spec.families.sigmoid_moe import SigmoidMoeSettings
from paceline.worker.spec.layers import AttentionSpec, RoutingSpec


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
