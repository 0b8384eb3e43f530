"""The checkpoints of small floats, other than compressed-tensors'."""

from collections.abc import Iterable
from typing import Literal

from pydantic import AliasChoices, Field

from paceline.kernels.interface.formats import FP8, MXFP4, NVFP4, WeightFormat
from paceline.worker.spec.stored.format import StoredFormat


class BlockFp8(StoredFormat):
    """FP8 in square blocks."""

    quant_method: Literal["fp8"]
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[Literal[128], Literal[128]]
    fmt: Literal["e4m3"] = "e4m3"

    @property
    def held_as(self) -> WeightFormat:
        return FP8


class Mxfp4(StoredFormat):
    """As gpt-oss has it: stacked experts alone."""

    quant_method: Literal["mxfp4"]

    @property
    def held_as(self) -> WeightFormat:
        return MXFP4

    @property
    def spares_attention(self) -> bool:
        return True


class ModelOpt(StoredFormat):
    quant_method: Literal["modelopt"]
    quant_algo: Literal["NVFP4", "W4A16_NVFP4", "FP8"]
    group_size: Literal[16] | None = None
    ignore: tuple[str, ...] = Field((), validation_alias=AliasChoices("ignore", "exclude_modules"))

    @property
    def held_as(self) -> WeightFormat:
        return FP8 if self.quant_algo == "FP8" else NVFP4

    @property
    def exempt(self) -> Iterable[str]:
        return self.ignore
