from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Self

from paceline.kernels.interface.masks import AttentionMask
from paceline.worker.spec.drafters.drafter import OnHiddenStatesSpec
from paceline.worker.spec.layers import GatedDeltaSpec
from paceline.worker.spec.model import ModelSpec


class MtpSpec(OnHiddenStatesSpec):
    """The target's own multi-token prediction head, which is one layer."""

    kind = "mtp"
    has_own_folder = False

    @classmethod
    def is_in_target(cls, target: ModelSpec, tensors: Container[str] | None) -> bool:
        head = target.mtp
        return head is not None and (tensors is None or head.weight(head.join) in tensors)

    @classmethod
    def read(cls, folder: Path, target: ModelSpec) -> Self:
        head = target.mtp
        assert head
        assert not isinstance(head.layer.mixer, GatedDeltaSpec)
        mixer = replace(head.layer.mixer, mask=AttentionMask(first=cls.first_row))
        unused = [prefix for prefix in target.unused if prefix != head.prefix]
        unused += [head.prefix + name for name in head.copies]
        layers, prefix = (replace(head.layer, mixer=mixer),), head.prefix + head.layer_prefix
        return cls(replace(target, layers=layers, layer_prefix=prefix, unused=(*unused,)))
