"""Qwen2, Qwen3 and Qwen3-MoE.

Qwen1.5-MoE and Qwen2-MoE.
"""

from typing import Literal

from pydantic import Field, PositiveInt

from paceline.worker.config.families.settings import DecoderSettings, MoeSettings
from paceline.worker.config.layers import DenseSpec, LayerSpec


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


class Qwen2Moe(MoeSettings):
    qkv_bias: bool = True
    norm_topk_prob: bool = False
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: PositiveInt
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def layer(self, index: int) -> LayerSpec:
        attention = self.attention(qkv_bias=self.qkv_bias)
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return LayerSpec(attention, DenseSpec(self.intermediate_size))
        size = self.shared_expert_intermediate_size
        shared = DenseSpec(size, "mlp.shared_expert.", "mlp.shared_expert_gate.weight")
        routing = self.routing(renormalise=self.norm_topk_prob)
        experts = self.experts(routing, inner_size=self.moe_intermediate_size, shared=shared)
        return LayerSpec(attention, experts)
