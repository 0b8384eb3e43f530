"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Literal

from pydantic import Field, PositiveInt

from paceline.worker.spec.families.settings import DecoderSettings, MoeSettings
from paceline.worker.spec.layers import DenseSpec, LayerSpec


class Qwen2(DecoderSettings):
    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(qkv_bias=True), DenseSpec(self.intermediate_size))


class Qwen3(DecoderSettings):
    """Also the backbone of Higgs and of DFlash."""

    head_dim: PositiveInt = 128

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(qk_norm="each head"), DenseSpec(self.intermediate_size))


class Qwen3Moe(MoeSettings):
    intermediate_size: PositiveInt = Field(validation_alias="moe_intermediate_size")
    norm_topk_prob: bool = False
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] | None = Field(default=None, max_length=0)

    def layer(self, index: int) -> LayerSpec:
        experts = self.experts(self.routing(renormalise=self.norm_topk_prob))
        return LayerSpec(self.attention(qk_norm="each head"), experts)
