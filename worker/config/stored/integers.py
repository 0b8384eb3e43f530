"""AWQ, GPTQ, and AutoRound, which packs as one of those does."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from paceline.kernels.interface.formats import BF16, INT8, WeightFormat
from paceline.worker.config.stored.format import GroupSize, StoredFormat, int4_for

_NAME = re.compile(r"[\w.]+")


class Awq(StoredFormat):
    """AWQ loads in 4 bits, with zeros, in its GEMM packing."""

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


class Scheme(BaseModel):
    """How a module's weights were rounded. With desc_act, its g_idx has each input's group."""

    model_config = ConfigDict(frozen=True)

    bits: Literal[4, 8]
    group_size: GroupSize = 128
    sym: bool = True
    desc_act: bool | None = False
    data_type: str = Field("int", pattern="int")

    @property
    def held_as(self) -> WeightFormat:
        """Bytes that the int8 kernels cannot take are widened, and not rounded again."""
        if self.bits == 4:
            return int4_for(self.group_size, has_zeros=not self.sym)
        whole_groups = self.group_size == -1 or self.group_size % INT8.group == 0
        return INT8 if whole_groups and self.sym and not self.desc_act else BF16


class _Rule(NamedTuple):
    modules: str
    scheme: Scheme | None  # None leaves them in 16 bits


def _schemes_over(usual: Mapping[str, Any], rules: Any) -> dict[str, dict[str, Any]]:
    """A rule names only what differs."""
    if not isinstance(rules, dict) or not all(isinstance(x or {}, dict) for x in rules.values()):
        raise ValueError("it must map modules to their settings")
    return {modules: {**usual, **(own or {})} for modules, own in rules.items()}


class ByModule(Scheme, StoredFormat):
    """A usual scheme, and rules that give some modules their own."""

    @property
    def zero_offset(self) -> int:
        """GPTQ's first packing takes this much off each zero."""
        raise NotImplementedError

    def scheme_of(self, module: str) -> Scheme:
        """Returns the scheme of a module whose tensors show that it is quantised."""
        rule = self._rule_for(module)
        return (rule and rule.scheme) or self

    def _rule_for(self, module: str) -> _Rule | None:
        raise NotImplementedError

    def _format_of_module(self, names: list[str]) -> WeightFormat | None:
        rule = next(filter(None, map(self._rule_for, names)), _Rule("", self))
        return rule.scheme.held_as if rule.scheme and rule.scheme.held_as.group else None


class Gptq(ByModule):
    """In GPTQ, the first pattern of `dynamic` that matches a module gives its scheme."""

    quant_method: Literal["gptq"]
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: tuple[_Rule, ...] = ()

    @field_validator("dynamic", mode="before")
    @classmethod
    def _as_rules(cls, given: Any, info: ValidationInfo) -> Any:
        rules = []
        for modules, scheme in _schemes_over(info.data, given or {}).items():
            exempts, pattern = modules.startswith("-:"), re.sub(r"^[+-]:", "", modules)
            with suppress(re.error):  # It matches nothing, and every shape is checked.
                rules.append((re.compile(pattern).pattern, None if exempts else scheme))
        return rules

    @property
    def zero_offset(self) -> int:
        return 1 if self.checkpoint_format == "gptq" else 0

    def _rule_for(self, module: str) -> _Rule | None:
        return next((rule for rule in self.dynamic if re.match(rule.modules, module)), None)


class AutoRound(ByModule):
    """In AutoRound, a rule with a module's very name comes before any pattern."""

    quant_method: Literal["auto-round"]
    packing_format: Literal[
        "auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:gptqmodel", "auto_round"
    ] = "auto_round:auto_gptq"
    block_name_to_quantize: tuple[str, ...] = ()
    extra_config: tuple[_Rule, ...] = ()
    rotation_config: None = None
    spinquant_config: None = None

    @field_validator("block_name_to_quantize", mode="before")
    @classmethod
    def _as_prefixes(cls, given: Any) -> Any:
        return (
            [each.strip() for each in given.split(",")] if isinstance(given, str) else given or ()
        )

    @field_validator("extra_config", mode="before")
    @classmethod
    def _as_rules(cls, given: Any, info: ValidationInfo) -> Any:
        schemes = _schemes_over(info.data, given or {})
        return [(name, None if x.get("bits") in (16, 32) else x) for name, x in schemes.items()]

    @model_validator(mode="after")
    def _check_packing(self) -> Self:
        widths = {self.bits, *(rule.scheme.bits for rule in self.extra_config if rule.scheme)}
        if self.packs_as_awq and widths != {4}:
            raise ValueError("AWQ's packing has only 4 bits")
        return self

    @property
    def packs_as_awq(self) -> bool:
        return self.packing_format == "auto_round:auto_awq"

    @property
    def zero_offset(self) -> int:
        return 1 if self.packing_format == "auto_round:auto_gptq" else 0

    def _rule_for(self, module: str) -> _Rule | None:
        found = (rule for pattern, rule in self._patterns if pattern.search(module))
        return self._by_name.get(module) or next(found, None)

    def _format_of_module(self, names: list[str]) -> WeightFormat | None:
        blocks = self.block_name_to_quantize or ("",)
        is_quantised = any(name.startswith(blocks) or self._rule_for(name) for name in names)
        return super()._format_of_module(names) if is_quantised else None

    @cached_property
    def _by_name(self) -> dict[str, _Rule]:
        """There may be a rule for each expert."""
        return {rule.modules: rule for rule in self.extra_config}

    @cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], _Rule]]:
        patterns = []
        for rule in self.extra_config:
            if not _NAME.fullmatch(rule.modules):
                with suppress(re.error):
                    patterns.append((re.compile(rule.modules), rule))
        return patterns
