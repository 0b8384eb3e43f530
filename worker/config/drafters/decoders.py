"""Drafters that are decoders like their target: a smaller model, its MTP head and its shadow."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from paceline.common.errors import StartupError
from paceline.common.files import read_json
from paceline.kernels.interface.formats import INT4, AttentionMask
from paceline.worker.config.caches import CacheSpec
from paceline.worker.config.drafters.drafter import (
    SPECULATORS_KIND,
    DrafterSpec,
    OnHiddenStatesSpec,
    require_same,
)
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.layers import AttentionSpec, LatentSpec
from paceline.worker.config.layout import Layout
from paceline.worker.config.model import ModelSpec
from paceline.worker.config.stored.format import WeightPlan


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

    def weight_bytes(self, layout: Layout) -> int:
        return self.model.weight_bytes()


class MtpSpec(OnHiddenStatesSpec):
    """The target's own multi-token prediction head, which is one layer."""

    kind = "mtp"
    is_split = True
    has_own_folder = False

    @classmethod
    def is_in_target(cls, target: ModelSpec, tensors: Container[str] | None) -> bool:
        head = target.mtp
        return head is not None and (tensors is None or head.weight(head.join) in tensors)

    @classmethod
    def read(cls, folder: Path, target: ModelSpec) -> Self:
        head = target.mtp
        assert head
        mask = AttentionMask(first=cls.first_row)
        blocks = (
            replace(block, mask=mask) if isinstance(block, AttentionSpec | LatentSpec) else block
            for block in head.layer.blocks
        )
        unused = [prefix for prefix in target.unused if prefix != head.prefix]
        unused += [head.prefix + name for name in head.copies]
        layers, prefix = (
            (replace(head.layer, blocks=tuple(blocks)),),
            head.prefix + head.layer_prefix,
        )
        return cls(replace(target, layers=layers, layer_prefix=prefix, unused=(*unused,)))

    def member_caches(self, members: int) -> tuple[CacheSpec, ...]:
        return *self.model.member_caches(members), self.hidden_states

    def weight_bytes(self, layout: Layout) -> int:
        """It uses the target's head. Every rank holds the matrix that joins its two inputs."""
        join = 2 * self.model.hidden_size**2 * self.model.weights.of_tables.bytes_per_weight
        return self.model.layer_bytes(layout) + int(join)


class ShadowSpec(DrafterSpec):
    """The target itself in 4 bits, sharded as it is, with its embedding and its caches."""

    kind = "self"
    is_split = True
    has_own_folder = False
    is_automatic = False  # it costs memory

    @classmethod
    def is_in_target(cls, target: ModelSpec, tensors: Container[str] | None) -> bool:
        return True

    @classmethod
    def read(cls, folder: Path, target: ModelSpec) -> Self:
        if target.weights.of_layers.bits == 4:
            raise StartupError(
                "--speculate self drafts with a 4-bit copy of the weights, and this model's "
                f"are {target.weights.of_layers.name} already"
            )
        return cls(replace(target, weights=WeightPlan(rounding=INT4)))

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return ()

    def weight_bytes(self, layout: Layout) -> int:
        return self.model.layer_bytes(layout) + self.model.table_bytes // layout.ranks
