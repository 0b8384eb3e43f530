"""The keys of a family in which some layers see only a window."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from paceline.kernels.interface.formats import CAUSAL, AttentionMask
from paceline.worker.config.families.settings import DecoderSettings

FULL, SLIDING = "full_attention", "sliding_attention"


class WindowSettings(DecoderSettings):
    """`layer_types` says which layers see a window, and at least one sees everything."""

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
        """Splits transformers' spelling into rope_parameters, for full layers, and sliding_rope."""
        by_type = raw.get("rope_parameters")
        if not isinstance(by_type, Mapping) or not {FULL, SLIDING} <= by_type.keys():
            raise ValueError(f"rope_parameters must have a {FULL} and a {SLIDING}")
        if by_type.get("rope_type", "default") != "default":
            raise ValueError(f"rope_parameters must have its rope_type in {FULL} and {SLIDING}")
        ropes = {kind: cls._rope_of_type(raw, kind) for kind in (FULL, SLIDING)}
        # Read as a model with one RoPE is, rope_scaling would push a type's own keys aside.
        as_one = {kind: cls.whole_rope({**raw, "rope_parameters": by_type[kind]}) for kind in ropes}
        return {
            **raw,
            "rope_scaling": None,
            "rope_parameters": ropes[FULL],
            "sliding_rope": ropes[SLIDING],
            "corrected_keys": () if ropes == as_one else ("rope_scaling",),
        }

    @classmethod
    def _rope_of_type(cls, raw: Mapping[str, Any], kind: str) -> object:
        """rope_scaling stretches every type's RoPE, but its theta is the full layers' alone."""
        own, scaling = raw["rope_parameters"][kind], raw.get("rope_scaling") or {}
        if not isinstance(own, Mapping) or not isinstance(scaling, Mapping):
            raise ValueError(f"rope_scaling and the {kind} of rope_parameters must be objects")
        added = {key: value for key, value in scaling.items() if value is not None}
        if kind == SLIDING:
            added.pop("rope_theta", None)
        ours, theirs = (each.get("rope_type", each.get("type", "default")) for each in (own, added))
        if "default" not in (ours, theirs) and ours != theirs:
            raise ValueError(f"rope_scaling is {theirs}, but the RoPE of {kind} is {ours} already")
        merged = {**own, **added, "rope_type": ours if theirs == "default" else theirs}
        return cls.whole_rope({**raw, "rope_scaling": None, "rope_parameters": merged})
