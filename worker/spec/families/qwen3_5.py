"""The hybrids Qwen3.5 and Qwen3.5-MoE, for text only."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from paceline.kernels.interface.sizes import MAX_TAPS
from paceline.worker.spec.families.settings import DecoderSettings, MoeSettings
from paceline.worker.spec.model import DenseMlp, ExpertMlp, ModelConfig, Recurrent


class Qwen35(DecoderSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"partial_rotary_factor": 0.25}
    head_dim: PositiveInt = 256
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: int = Field(default=128, gt=0, multiple_of=16)
    linear_value_head_dim: int = Field(default=128, gt=0, multiple_of=16)
    linear_conv_kernel_dim: int = Field(default=4, ge=1, le=MAX_TAPS)
    output_gate_type: Literal["silu", "swish"] | None = None
    attn_output_gate: Literal[True] = True

    def mlp(self) -> DenseMlp | ExpertMlp:
        return DenseMlp(self.intermediate_size)

    def describe(self) -> ModelConfig:
        layers = range(self.num_hidden_layers)
        linear = [(layer + 1) % self.full_attention_interval > 0 for layer in layers]
        if self.layer_types:
            linear = [kind == "linear_attention" for kind in self.layer_types]
        if len(linear) != len(layers) or all(linear):
            raise ValueError("layer_types must name every layer, and one must be full_attention")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        recurrent = Recurrent(
            frozenset(layer for layer in layers if linear[layer]),
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
        )
        return self.decoder(
            self.mlp(),
            norm_offset=1.0,
            qk_norm="each head",
            attention_gate=True,
            recurrent=recurrent if recurrent.layers else None,
            unused=("model.visual.", "mtp."),
        )


class Qwen35Moe(Qwen35, MoeSettings):
    intermediate_size: PositiveInt = Field(validation_alias="moe_intermediate_size")
    shared_expert_intermediate_size: PositiveInt

    def mlp(self) -> ExpertMlp:
        return self.experts(shared_size=self.shared_expert_intermediate_size)
