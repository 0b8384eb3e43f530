"""Llama, and Mixtral, which gives it experts."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import PositiveFloat

from paceline.worker.config.families.settings import DecoderSettings, MoeSettings
from paceline.worker.config.layers import DenseSpec, LayerSpec


class Llama(DecoderSettings):
    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(), DenseSpec(self.intermediate_size))


class Mixtral(MoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"rope_theta": 1e6}
    rms_norm_eps: PositiveFloat = 1e-5

    def layer(self, index: int) -> LayerSpec:
        routing = self.routing(names=("block_sparse_moe.gate.weight", "mlp.gate.weight"))
        separate = tuple(f"block_sparse_moe.experts.{{}}.w{part}.weight" for part in (1, 3, 2))
        return LayerSpec(self.attention(), self.experts(routing, separate=separate))
