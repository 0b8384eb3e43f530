from dataclasses import dataclass
from typing import Any, Literal

from pydantic import NonNegativeInt

from paceline.worker.spec.drafters.dflash import DflashSettings, DflashSpec
from paceline.worker.spec.drafters.layouts import SPECULATORS_KIND, flatten


class DsparkSettings(DflashSettings):
    model_type: Literal["qwen3", "llama"] = "qwen3"  # `speculators` builds Qwen3's layers for both
    sample_from_anchor: bool = True
    markov_rank: NonNegativeInt = 256
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool | None = None  # None: if its tensors are there
    confidence_head_with_markov: bool = True
    selector_rank: Literal[0] = 0


@dataclass(frozen=True)
class DsparkSpec(DflashSpec):
    """DFlash with a Markov head and a confidence head, in DeepSpec's layout or `speculators`'."""

    kind = "dspark"
    settings_type = DsparkSettings

    settings: DsparkSettings

    @classmethod
    def is_in_folder(cls, config: dict[str, Any]) -> bool:
        if SPECULATORS_KIND in config:
            return bool(config[SPECULATORS_KIND] == cls.kind)
        named = "dspark" in str(config.get("architectures")).lower()
        return named or bool(flatten(config).get("markov_rank"))

    def weight_bytes(self, ranks: int) -> int:
        """It is taken to have an embedding and a head of its own."""
        share = 2 + 2 * self.settings.markov_rank / self.model.hidden_size
        return self.layer_bytes + int(share * self.model.table_bytes)
