"""GLM-4.5 to 4.7. GLM-4.7-Flash is in deepseek_v3.py."""

from collections.abc import Mapping
from typing import ClassVar

from paceline.worker.spec.families.sigmoid_moe import SigmoidMoeSettings
from paceline.worker.spec.layers import AttentionSpec


class Glm4Moe(SigmoidMoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"partial_rotary_factor": 0.5}
    attention_bias: bool = False
    use_qk_norm: bool = False

    def mixer(self, index: int) -> AttentionSpec:
        norm = "each head" if self.use_qk_norm else "none"
        return self.attention(qkv_bias=self.attention_bias, qk_norm=norm)
