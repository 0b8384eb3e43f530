"""The quantised checkpoints that load, and the formats in which a model's weights are held."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from paceline.kernels.interface.formats import BF16, FP8, INT8, WeightFormat

ROUNDINGS = {"none": None, "int8": INT8}
"""By the value of --quantization."""


class BlockFp8(BaseModel):
    """The quantization_config of FP8 in square blocks. A tensor's type says if it is FP8."""

    model_config = ConfigDict(frozen=True)
    held_as: ClassVar[WeightFormat] = FP8

    quant_method: Literal["fp8"]
    weight_block_size: tuple[Literal[128], Literal[128]]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"

    @model_validator(mode="wrap")
    @classmethod
    def _name_the_kind(cls, raw: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(raw)
        except ValidationError:
            known = raw if isinstance(raw, dict) else {}
            kind = ", ".join(
                f"{key} {known[key]!r:.40}" for key in cls.model_fields if key in known
            )
            raise ValueError(
                f"only FP8 in E4M3 blocks of 128 by 128 loads, not {kind or 'this'}"
            ) from None


CheckpointFormat = BlockFp8 | None
"""None is plain floats. Each has a reader in worker/weights/readers.py."""


@dataclass(frozen=True)
class WeightPlan:
    """How the checkpoint stores its matrices, and what those in 16 bits become at load."""

    stored: CheckpointFormat = None
    rounding: WeightFormat | None = None

    @property
    def name(self) -> str:
        """As in ServerInfoResponse."""
        formats = self.stored and self.stored.held_as, self.rounding
        return "+".join(each.name for each in formats if each) or "none"

    @property
    def of_layers(self) -> WeightFormat:
        return self.stored.held_as if self.stored else self.of_tables

    @property
    def of_tables(self) -> WeightFormat:
        """The embedding and the head, which checkpoints leave in 16 bits."""
        return self.rounding or BF16
