"""Qwen1.5-MoE and Qwen2-MoE."""

from pydantic import PositiveInt

from paceline.worker.spec.families.settings import MoeSettings
from paceline.worker.spec.layers import DenseSpec, LayerSpec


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
