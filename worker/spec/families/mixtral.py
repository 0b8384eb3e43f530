from collections.abc import Mapping
from typing import ClassVar

from pydantic import PositiveFloat

from paceline.worker.spec.families.settings import MoeSettings
from paceline.worker.spec.model import ModelConfig


class Mixtral(MoeSettings):
    rope_defaults: ClassVar[Mapping[str, float]] = {"rope_theta": 1e6}
    rms_norm_eps: PositiveFloat = 1e-5

    def describe(self) -> ModelConfig:
        separate = tuple(f"block_sparse_moe.experts.{{}}.w{part}.weight" for part in (1, 3, 2))
        routers = "block_sparse_moe.gate.weight", "mlp.gate.weight"
        return self.decoder(self.experts(routers=routers, separate=separate))
