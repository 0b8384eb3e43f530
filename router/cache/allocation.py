"""What a running sequence holds on its home."""

from dataclasses import dataclass, field

from paceline.router.cache.keys import BlockKeys


@dataclass(slots=True)
class Window:
    """Its blocks in the window layers' pool. The numbers are places in its table there."""

    first: int = 0
    blocks: list[int] = field(default_factory=list)  # from `first` on
    sent: int = 0
    published: int = 0
    forks: tuple[int, ...] = ()  # rows at which a later prompt is likely to part from it

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


@dataclass(eq=False, slots=True)
class Allocation:
    """A slot and its share of each cache. Finishing, cancelling or preempting ends its epoch."""

    slot: int
    epoch: int
    home: int
    keys: BlockKeys
    prefill_end: int  # where its prefill ends; it moves on through a reply that is verified
    rows: int  # settled in the cache
    row_limit: int  # of the latest plan
    widest: int  # the most rows that one verify can add
    most_rows: int  # that it will ever hold
    fewest_ahead: int = 0  # rows that the plans in flight add if no draft is accepted
    cuts: tuple[int, ...] = ()  # where a cache needs a prefill chunk to end

    blocks: list[int] = field(default_factory=list)
    blocks_sent: int = 0
    published: int = 0  # leading blocks that were offered to the prefix cache

    window: Window = field(default_factory=Window)
    restore: int | None = None  # the snapshot that its first chunk starts from

    @property
    def fewest(self) -> int:
        """The fewest rows that the cache can hold once the plans in flight have run."""
        return self.rows + self.fewest_ahead

    @property
    def furthest(self) -> int:
        """The most."""
        return min(self.row_limit, self.rows + self.fewest_ahead * self.widest)

    @property
    def prefill_left(self) -> int:
        left = self.prefill_end - self.rows - self.fewest_ahead
        return left if left > 0 else 0

    def next_chunk(self, budget: int) -> int:
        start = self.fewest
        return min(self.prefill_left, budget, *(cut - start for cut in self.cuts if cut > start))
