"""AWQ and GPTQ."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from paceline.kernels.interface.formats import WeightFormat
from paceline.worker.spec.stored.format import GroupSize, StoredFormat, int4_for


class Awq(StoredFormat):
    quant_method: Literal["awq"]
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())] = Field(
        "gemm", validation_alias=AliasChoices("version", "format")
    )
    zero_point: Literal[True] = True
    modules_to_not_convert: tuple[str, ...] | None = None

    @property
    def held_as(self) -> WeightFormat:
        return int4_for(self.group_size, has_zeros=True)

    @property
    def exempt(self) -> Iterable[str]:
        return self.modules_to_not_convert or ()


class Gptq(StoredFormat):
    """With or without desc_act, which a matrix's g_idx shows."""

    quant_method: Literal["gptq"]
    bits: Literal[4]
    group_size: GroupSize = 128
    sym: bool = True
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: tuple[str, ...] = ()

    @field_validator("dynamic", mode="before")
    @classmethod
    def _only_exemptions(cls, rules: Any) -> Any:
        if not isinstance(rules, dict):
            return rules or ()
        if any(settings for rule, settings in rules.items() if not rule.startswith("-:")):
            raise ValueError("modules may be left out, but may not have settings of their own")
        return tuple(rule for rule in rules if rule.startswith("-:"))

    @property
    def held_as(self) -> WeightFormat:
        return int4_for(self.group_size, has_zeros=not self.sym)

    @property
    def exempt(self) -> Iterable[str]:
        return self.dynamic
