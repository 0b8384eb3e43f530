"""The configs that compressed-tensors and llm-compressor write."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from paceline.kernels.interface.formats import FP8, MXFP4, NVFP4, WeightFormat
from paceline.worker.config.stored.format import StoredFormat, int4_for

_Packing = Literal[
    "pack-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
]
_FP4_BY_GROUP = {kind.group: kind for kind in (MXFP4, NVFP4)}


class _Rounding(BaseModel):
    model_config = ConfigDict(frozen=True)

    type: Literal["int", "float"] = "int"
    num_bits: int = 8
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Literal[128], Literal[128]] | None = None
    symmetric: bool = True

    @property
    def held_as(self) -> WeightFormat:
        kind, size = f"{self.type}{self.num_bits}", self.group_size or -1
        if kind == "int4" and self.strategy in ("group", "channel"):
            return int4_for(size, has_zeros=not self.symmetric)
        if kind == "float8" and self.symmetric and self.strategy in ("channel", "tensor", "block"):
            return FP8
        if kind == "float4" and self.symmetric and size in _FP4_BY_GROUP:
            return _FP4_BY_GROUP[size]
        raise ValueError(
            f"{kind} weights by {self.strategy} do not load; int4, FP8, NVFP4 and MXFP4 do"
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _ = self.held_as
        return self


class _Scheme(BaseModel):
    model_config = ConfigDict(frozen=True)

    weights: _Rounding
    format: _Packing | None = None


class CompressedTensors(StoredFormat):
    """Different modules may have different schemes."""

    quant_method: Literal["compressed-tensors"]
    config_groups: tuple[_Scheme, ...] = Field(min_length=1)
    format: _Packing
    ignore: tuple[str, ...] | None = None
    sparsity_config: None = None
    transform_config: None = None

    @field_validator("config_groups", mode="before")
    @classmethod
    def _without_names(cls, groups: Any) -> Any:
        return list(groups.values()) if isinstance(groups, dict) else groups

    @field_validator("sparsity_config", "transform_config", mode="before")
    @classmethod
    def _drop_if_idle(cls, config: Any) -> Any:
        is_dense = isinstance(config, dict) and config.get("format") == "dense"
        return None if is_dense else config or None

    @model_validator(mode="after")
    def _check_packing(self) -> Self:
        for scheme in self.config_groups:
            packing = scheme.format or self.format
            if scheme.weights.num_bits == 4 and packing in ("float-quantized", "naive-quantized"):
                raise ValueError(f"4-bit weights must be packed, and format is {packing}")
        return self

    @property
    def held_as(self) -> WeightFormat:
        """The narrowest scheme counts, as the experts usually have it and are most of a model."""
        kinds = (scheme.weights.held_as for scheme in self.config_groups)
        return min(kinds, key=lambda kind: kind.bytes_per_weight)

    @property
    def int4_group_sizes(self) -> list[int]:
        roundings = (scheme.weights for scheme in self.config_groups)
        return [each.group_size or -1 for each in roundings if each.type == "int"]

    @property
    def has_blocks(self) -> bool:
        return any(scheme.weights.block_structure for scheme in self.config_groups)

    @property
    def exempt(self) -> Iterable[str]:
        return self.ignore or ()
