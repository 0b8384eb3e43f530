"""OLMoE, which norms its queries and keys over all the heads at once."""

from pydantic import PositiveFloat

from paceline.worker.config.families.settings import MoeSettings
from paceline.worker.config.layers import LayerSpec


class Olmoe(MoeSettings):
    rms_norm_eps: PositiveFloat = 1e-5
    norm_topk_prob: bool = False
    clip_qkv: None = None

    def layer(self, index: int) -> LayerSpec:
        experts = self.experts(self.routing(renormalise=self.norm_topk_prob))
        return LayerSpec.of(self.attention(qk_norm="all heads"), experts)
