"""gpt-oss, which has windows, attention sinks and biased experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from paceline.kernels.interface.formats import Gate
from paceline.worker.config.families.settings import MoeSettings
from paceline.worker.config.families.windows import WindowSettings
from paceline.worker.config.layers import LayerSpec


class GptOss(WindowSettings, MoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"rope_theta": 150000.0}
    rms_norm_eps: PositiveFloat = 1e-5
    head_dim: PositiveInt = 64
    attention_bias: bool = True
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    @classmethod
    def whole_rope(cls, raw: Mapping[str, Any]) -> object:
        if not (raw.get("rope_scaling") or raw.get("rope_parameters")):
            raise ValueError("rope_scaling is missing")
        return super().whole_rope(raw)

    def layer(self, index: int) -> LayerSpec:
        biased = self.attention_bias
        attention = self.attention(
            mask=self.mask(index), qkv_bias=biased, out_bias=biased, sinks="sinks"
        )
        experts = self.experts(
            self.routing(names=("mlp.router.weight",), bias="mlp.router.bias"),
            gate=Gate(self.swiglu_alpha, limit=self.swiglu_limit, shift=1.0),
            alternating=True,
        )
        return LayerSpec.of(attention, experts)
