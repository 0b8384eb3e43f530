"""The keys of a family in which some layers see only a window."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from paceline.kernels.interface.masks import CAUSAL, AttentionMask
from paceline.worker.spec.families.settings import DecoderSettings

FULL, SLIDING = "full_attention", "sliding_attention"


class WindowSettings(DecoderSettings):
    sliding_window: PositiveInt
    layer_types: list[Literal["full_attention", "sliding_attention"]]

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if len(self.layer_types) != self.num_hidden_layers or FULL not in self.layer_types:
            raise ValueError(f"layer_types must name every layer, and one must be {FULL}")
        return self

    def slides(self, index: int) -> bool:
        return self.layer_types[index] == SLIDING

    def mask(self, index: int) -> AttentionMask:
        return AttentionMask(window=self.sliding_window) if self.slides(index) else CAUSAL

    @classmethod
    def with_a_rope_for_each_type(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        """From transformers' spelling, to rope_parameters for full layers and sliding_rope."""
        by_type = raw.get("rope_parameters")
        if not isinstance(by_type, Mapping) or not {FULL, SLIDING} <= by_type.keys():
            raise ValueError(f"rope_parameters must have a {FULL} and a {SLIDING}")
        sliding = cls.whole_rope({**raw, "rope_parameters": by_type[SLIDING]})
        return {**raw, "rope_parameters": by_type[FULL], "sliding_rope": sliding}
