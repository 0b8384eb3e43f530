from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Self

from paceline.kernels.interface.masks import AttentionMask
from paceline.worker.spec.drafters.drafter import OnHiddenStatesSpec
from paceline.worker.spec.layers import AttentionSpec
from paceline.worker.spec.model import ModelSpec

PREFIX = "mtp."


class MtpSpec(OnHiddenStatesSpec):
    """The target's own multi-token prediction head, which is one layer."""

    kind = "mtp"
    has_own_folder = False

    @classmethod
    def is_in_target(cls, target: ModelSpec, tensors: Container[str] | None) -> bool:
        return target.mtp is not None and (tensors is None or f"{PREFIX}fc.weight" in tensors)

    @classmethod
    def read(cls, folder: Path, target: ModelSpec) -> Self:
        assert target.mtp
        assert isinstance(target.mtp.mixer, AttentionSpec)
        mixer = replace(target.mtp.mixer, mask=AttentionMask(first=cls.first_row))
        unused = tuple(prefix for prefix in target.unused if prefix != PREFIX)
        return cls(replace(target, layers=(replace(target.mtp, mixer=mixer),), unused=unused))
