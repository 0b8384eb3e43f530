"""What the supervisor and rank 0 know of a model drafter."""

from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from paceline.proto.system.errors import StartupError
from paceline.worker.spec.caches import CacheSpec, HiddenSpec
from paceline.worker.spec.model import ModelSpec


@dataclass(frozen=True)
class DrafterSpec:
    """Each kind is a subclass: how it is recognised, its size and its limits."""

    kind: ClassVar[str]  # its value of --speculate
    has_own_folder: ClassVar[bool] = True  # or else it comes from the target's checkpoint
    is_automatic: ClassVar[bool] = True  # --speculate auto may choose it
    one_pass: ClassVar[bool] = False  # makes all of a span's drafts, from its anchor alone
    first_row: ClassVar[int] = 0  # the first position that it reads

    model: ModelSpec

    @classmethod
    def is_in_folder(cls, config: dict[str, Any]) -> bool:
        """Whether --draft-model, which has this config.json, is of this kind."""
        return False

    @classmethod
    def is_in_target(cls, target: ModelSpec, tensors: Container[str] | None) -> bool:
        """Whether the target's checkpoint holds one. Dummy weights have no list of tensors."""
        return False

    @classmethod
    def read(cls, folder: Path, target: ModelSpec) -> Self:
        """Refuses a drafter that does not fit its target."""
        raise NotImplementedError

    def most_drafts(self, wanted: int) -> int:
        """That one call makes for a span, if --max-drafts is `wanted`."""
        return wanted

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return self.model.caches

    @property
    def layer_bytes(self) -> int:
        return replace(self.model, tied_head=True).weight_bytes(1) - self.model.table_bytes

    def weight_bytes(self, ranks: int) -> int:
        """On each rank: its layers, and the target's whole head unless that rank has it already."""
        return self.layer_bytes + self.model.table_bytes * (ranks > 1)


class OnHiddenStatesSpec(DrafterSpec):
    """Each of its rows reads a hidden state that the target left at the position before."""

    first_row = 1

    @property
    def hidden_states(self) -> HiddenSpec:
        return HiddenSpec(self.model.hidden_size)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return *self.model.caches, self.hidden_states


def require_same(what: str, ours: int, theirs: int) -> None:
    if ours != theirs:
        raise StartupError(f"the drafter's {what} is {ours}, but the target's is {theirs}")
