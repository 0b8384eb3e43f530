"""Says how a cluster's ranks split a model between them. It imports no torch."""

from dataclasses import dataclass
from typing import Self

from paceline.proto.control_pb2 import Limits


@dataclass(frozen=True)
class Layout:
    """Groups the ranks into homes, whose members split attention and the dense layers.

    Routed experts are shared out whole over all the ranks, or else the only home slices each one.
    """

    ranks: int = 1
    home_ranks: int = 1
    slices_experts: bool = False

    @classmethod
    def of(cls, limits: Limits) -> Self:
        return cls(limits.ranks or 1, limits.home_ranks or 1, limits.sliced_experts)

    @property
    def homes(self) -> int:
        return self.ranks // self.home_ranks

    @property
    def flags(self) -> str:
        """Spells the layout as it is asked for."""
        if self.homes == 1:
            whole = self.ranks > 1 and not self.slices_experts
            return f"-tp {self.home_ranks}{' -ep' if whole else ''}"
        return (
            f"-dp {self.homes}"
            if self.home_ranks == 1
            else f"-tp {self.home_ranks} -dp {self.homes}"
        )


ONE_RANK = Layout()
