from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt, model_validator

from paceline.worker.spec.families.settings import MoeSettings
from paceline.worker.spec.layers import LayerSpec

_BLOCK = "block_sparse_moe"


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
            names=(f"{_BLOCK}.gate.weight",), choice_bias=f"{_BLOCK}.e_score_correction_bias"
        )
        separate = tuple(f"{_BLOCK}.experts.{{}}.w{part}.weight" for part in (1, 3, 2))
        experts = self.experts(routing, separate=separate)
        return LayerSpec(self.attention(qk_norm="all heads"), experts)
