"""Who holds what. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """Which experts, and which rows of the head, each rank holds: for loading and dispatch both."""

    rank: int = 0
    ranks: int = 1

    def shares(self, total: int) -> list[range]:
        """In order of rank."""
        ranks = self.ranks
        return [range(total * rank // ranks, total * (rank + 1) // ranks) for rank in range(ranks)]

    def own(self, total: int) -> range:
        return self.shares(total)[self.rank]
