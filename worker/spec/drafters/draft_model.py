from pathlib import Path
from typing import Any, Self

from paceline.proto.model.files import read_json
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.drafters.drafter import DrafterSpec, require_same
from paceline.worker.spec.drafters.layouts import SPECULATORS_KIND
from paceline.worker.spec.families.registry import read_config
from paceline.worker.spec.model import ModelSpec


class DraftModelSpec(DrafterSpec):
    """Any supported model that has the target's vocabulary."""

    kind = "draft"

    @classmethod
    def is_in_folder(cls, config: dict[str, Any]) -> bool:
        return True

    @classmethod
    def read(cls, folder: Path, target: ModelSpec) -> Self:
        if other := read_json(folder / "config.json").get(SPECULATORS_KIND):
            raise StartupError(
                f"the drafter's {SPECULATORS_KIND} is {other!r:.40}; dflash, dspark and eagle3 load"
            )
        model = read_config(folder, target.weights.rounding)
        require_same("vocabulary", model.vocab_size, target.vocab_size)
        return cls(model)

    def weight_bytes(self, ranks: int) -> int:
        return self.model.weight_bytes(1)
