"""Llama, and the families that give it experts: Mixtral and Granite."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat

from paceline.worker.config.families.settings import DecoderSettings, MoeSettings
from paceline.worker.config.layers import DenseSpec, LayerSpec
from paceline.worker.config.model import ModelSpec

_MOE = "block_sparse_moe"


class Llama(DecoderSettings):
    def layer(self, index: int) -> LayerSpec:
        return LayerSpec.of(self.attention(), DenseSpec(self.intermediate_size))


class Mixtral(MoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"rope_theta": 1e6}
    rms_norm_eps: PositiveFloat = 1e-5

    def layer(self, index: int) -> LayerSpec:
        routing = self.routing(names=(f"{_MOE}.gate.weight", "mlp.gate.weight"))
        separate = tuple(f"{_MOE}.experts.{{}}.w{part}.weight" for part in (1, 3, 2))
        return LayerSpec.of(self.attention(), self.experts(routing, separate=separate))


class GraniteMoe(MoeSettings):
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def layer(self, index: int) -> LayerSpec:
        experts = self.experts(
            self.routing(names=(f"{_MOE}.router.layer.weight", f"{_MOE}.router.weight")),
            stacked=(f"{_MOE}.input_linear.weight", f"{_MOE}.output_linear.weight"),
            separate=tuple(f"{_MOE}.experts.{{}}.{x}_proj.weight" for x in ("gate", "up", "down")),
        )
        return LayerSpec.of(self.attention(scale=self.attention_multiplier), experts)

    def describe(self) -> ModelSpec:
        return replace(
            super().describe(),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )
