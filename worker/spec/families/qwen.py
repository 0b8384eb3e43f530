"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Literal

from pydantic import Field, PositiveInt

from paceline.worker.spec.families.settings import DecoderSettings, MoeSettings
from paceline.worker.spec.model import DenseMlp, ModelConfig


class Qwen2(DecoderSettings):
    def describe(self) -> ModelConfig:
        return self.decoder(DenseMlp(self.intermediate_size), qkv_bias=True)


class Qwen3(DecoderSettings):
    head_dim: PositiveInt = 128

    def describe(self) -> ModelConfig:
        return self.decoder(DenseMlp(self.intermediate_size), qk_norm="each head")


class Qwen3Moe(MoeSettings):
    intermediate_size: PositiveInt = Field(validation_alias="moe_intermediate_size")
    norm_topk_prob: bool = False
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] | None = Field(default=None, max_length=0)

    def describe(self) -> ModelConfig:
        return self.decoder(self.experts(renormalise=self.norm_topk_prob), qk_norm="each head")
