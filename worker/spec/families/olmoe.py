from pydantic import PositiveFloat

from paceline.worker.spec.families.settings import MoeSettings
from paceline.worker.spec.model import ModelConfig


class Olmoe(MoeSettings):
    rms_norm_eps: PositiveFloat = 1e-5
    norm_topk_prob: bool = False
    clip_qkv: None = None

    def describe(self) -> ModelConfig:
        return self.decoder(self.experts(renormalise=self.norm_topk_prob), qk_norm="all heads")
