from dataclasses import replace

from pydantic import PositiveFloat

from paceline.worker.config.families.settings import MoeSettings
from paceline.worker.config.layers import LayerSpec
from paceline.worker.config.model import ModelSpec

_BLOCK = "block_sparse_moe"


class GraniteMoe(MoeSettings):
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def layer(self, index: int) -> LayerSpec:
        experts = self.experts(
            self.routing(names=(f"{_BLOCK}.router.layer.weight", f"{_BLOCK}.router.weight")),
            stacked=(f"{_BLOCK}.input_linear.weight", f"{_BLOCK}.output_linear.weight"),
            separate=tuple(
                f"{_BLOCK}.experts.{{}}.{x}_proj.weight" for x in ("gate", "up", "down")
            ),
        )
        return LayerSpec(self.attention(scale=self.attention_multiplier), experts)

    def describe(self) -> ModelSpec:
        return replace(
            super().describe(),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )
