from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Self

from paceline.kernels.interface.formats import INT4
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.caches import CacheSpec
from paceline.worker.spec.drafters.drafter import DrafterSpec
from paceline.worker.spec.model import ModelSpec
from paceline.worker.spec.quantization import WeightPlan


class ShadowSpec(DrafterSpec):
    """The target itself in 4 bits, sharded as it is, with its embedding and its caches."""

    kind = "self"
    has_own_folder = False
    is_automatic = False  # it costs memory

    @classmethod
    def is_in_target(cls, target: ModelSpec, tensors: Container[str] | None) -> bool:
        return True

    @classmethod
    def read(cls, folder: Path, target: ModelSpec) -> Self:
        if target.weights.of_layers.bits == 4:
            raise StartupError(
                "--speculate self drafts with a 4-bit copy of the weights, and this model's "
                f"are {target.weights.of_layers.name} already"
            )
        return cls(replace(target, weights=WeightPlan(rounding=INT4)))

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return ()

    def weight_bytes(self, ranks: int) -> int:
        untied = replace(self.model, tied_head=False)
        return untied.weight_bytes(ranks) // ranks - self.model.table_bytes
