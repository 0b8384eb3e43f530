"""Says which rank holds what. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """One rank's place among all. Loading and dispatch both split experts and the head by it."""

    rank: int = 0
    ranks: int = 1

    def shares(self, total: int) -> list[range]:
        """Splits `total` things evenly, in order of rank."""
        ranks = self.ranks
        return [range(total * rank // ranks, total * (rank + 1) // ranks) for rank in range(ranks)]

    def own(self, total: int) -> range:
        return self.shares(total)[self.rank]
