"""The formats of a model's weights: as its checkpoint stores them, and as a rank holds them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import translate
from functools import cached_property
from itertools import combinations
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from paceline.kernels.interface.formats import BF16, INT4, INT4_GROUPS, INT8, WeightFormat, int4

ROUNDINGS = {"none": None, "int8": INT8, "int4": INT4}
"""Gives the format for each value of --quantization."""

_LAST_MATRICES = {"self_attn": "o_proj", "linear_attn": "out_proj"}
_ROOTS = "model.", "model.language_model.", "language_model.model."


def names_in(layer: int | str, module: str) -> list[str]:
    """Lists the whole names that a module may have. A layer is given by its number or prefix."""
    if isinstance(layer, str):
        return [layer + module]
    return [f"{root}layers.{layer}.{module}" for root in _ROOTS]


class StoredFormat(BaseModel):
    """Reads one kind of quantization_config.

    A key that would change the arithmetic admits only the values that its reader knows.
    A matrix's own tensors say whether it is quantised. Activations and the KV cache never are.
    """

    model_config = ConfigDict(frozen=True)

    @property
    def held_as(self) -> WeightFormat:
        raise NotImplementedError

    @property
    def exempt(self) -> Iterable[str]:
        """Lists names or patterns of the modules that it leaves in 16 bits."""
        return ()

    def format_of(self, layer: int | str, part: str) -> WeightFormat | None:
        """Returns a mixer's or dense MLP's format, as far as the config tells. None is 16 bits."""
        matrix = _LAST_MATRICES.get(part, "down_proj")
        return self._format_of_module(names_in(layer, f"{part}.{matrix}"))

    def format_of_experts(self, layer: int | str, module: str) -> WeightFormat | None:
        return self._format_of_module(names_in(layer, f"{module}.0.down_proj"))

    def _format_of_module(self, names: list[str]) -> WeightFormat | None:
        plain, patterns = self._exemptions
        # A plain name is the module, a parent of it, or any run of the words in its path.
        paths = [name.split(".") for name in names]
        runs = {".".join(p[i:j]) for p in paths for i, j in combinations(range(len(p) + 1), 2)}
        matched = any(pattern.match(name) for pattern in patterns for name in names)
        return None if matched or runs & plain else self.held_as

    @cached_property
    def _exemptions(self) -> tuple[set[str], list[re.Pattern[str]]]:
        plain, patterns = set(), []
        for rule in self.exempt:
            if rule.startswith(("re:", "-:")):
                with suppress(re.error):  # It bears only on an estimate of memory.
                    patterns.append(re.compile(rule.partition(":")[2]))
            elif "*" in rule:
                patterns.append(re.compile(translate(f"{rule}*")))
            else:
                plain.add(rule.strip("."))
        return plain, patterns


def int4_for(group_size: int, *, has_zeros: bool) -> WeightFormat:
    """The scale of a larger group, or with -1 of a whole row, is repeated."""
    if group_size in INT4_GROUPS:
        return int4(group_size, has_zeros=has_zeros)
    if group_size == -1 or (group_size > 0 and group_size % INT4_GROUPS[-1] == 0):
        return int4(INT4_GROUPS[-1], has_zeros=has_zeros)
    raise ValueError("a group must have 32 or 64 inputs, a multiple of 128, or a whole row")


def _checked(group_size: int) -> int:
    int4_for(group_size, has_zeros=False)
    return group_size


GroupSize = Annotated[int, AfterValidator(_checked)]


@dataclass(frozen=True)
class WeightPlan:
    """How the checkpoint stores its matrices, and what those in 16 bits become at load."""

    stored: StoredFormat | None = None
    rounding: WeightFormat | None = None

    @property
    def name(self) -> str:
        """Returns the name that ServerInfoResponse reports."""
        formats = self.stored and self.stored.held_as, self.rounding
        return "+".join(each.name for each in formats if each) or "none"

    @property
    def of_layers(self) -> WeightFormat:
        return self.stored.held_as if self.stored else self.of_tables

    def of_part(self, layer: int | str, part: str) -> WeightFormat:
        """A checkpoint may leave a mixer or a dense MLP wider than the rest."""
        return (self.stored and self.stored.format_of(layer, part)) or self.of_tables

    def of_experts(self, layer: int | str, module: str) -> WeightFormat:
        """A checkpoint may leave whole layers in 16 bits, above all its MTP layer."""
        return (self.stored and self.stored.format_of_experts(layer, module)) or self.of_tables

    @property
    def of_tables(self) -> WeightFormat:
        """Returns the format of the embedding and the head, which checkpoints leave in 16 bits."""
        return self.rounding or BF16
