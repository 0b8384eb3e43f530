"""Says which rank holds what. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Self

from paceline.proto.control_pb2 import Limits
from paceline.worker.config.slices import even_shares


@dataclass(frozen=True)
class Placement:
    """One rank's place among all.

    A home is a run of `home_ranks` ranks, its *members*, which all run the same rows. The first
    member samples for them. The head, and whole experts, are split over all the ranks.
    """

    rank: int = 0
    ranks: int = 1
    home_ranks: int = 1
    slices_experts: bool = False  # The only home's members each hold some columns of every expert.

    @classmethod
    def of(cls, limits: Limits, rank: int) -> Self:
        return cls(rank, limits.ranks or 1, limits.home_ranks or 1, limits.sliced_experts)

    @property
    def homes(self) -> int:
        return self.ranks // self.home_ranks

    @property
    def home(self) -> int:
        return self.rank // self.home_ranks

    @property
    def member(self) -> int:
        return self.rank % self.home_ranks

    @property
    def members(self) -> range:
        """Lists the ranks of this one's home."""
        return range(self.rank - self.member, self.rank - self.member + self.home_ranks)

    def at_first_members(self, by_home: list[int]) -> list[int]:
        """Turns a count for each home into one for each rank, in which later members have none."""
        return [0 if member else n for n in by_home for member in range(self.home_ranks)]

    def among_members(self, by_home: list[int]) -> list[int]:
        """Turns a count for each home into one for each rank, in which members have even shares."""
        if self.home_ranks == 1:
            return by_home
        return [len(share) for n in by_home for share in even_shares(n, self.home_ranks)]

    def shares(self, total: int) -> list[range]:
        """Splits `total` things evenly, in order of rank."""
        return even_shares(total, self.ranks)

    def own(self, total: int) -> range:
        return self.shares(total)[self.rank]
