"""What a running sequence holds on its home, and the seam for each kind of cache.

Names a block by all the tokens up to its end. Clients cannot make two keys collide.

What a running sequence holds on its home.

What the allocator asks of each kind of cache, in the order of an allocation's life.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.proto.wire_pb2 import Work


class BlockKeys:
    """The keys of a history's full blocks, each computed once. `tokens` may grow, not change."""

    def __init__(self, tokens: list[int], salt: str) -> None:
        self._tokens = tokens
        # Another kind of hash than a block's, so that no salt can pose as a prefix.
        self._root = hashlib.blake2s(salt.encode()).digest()
        self._keys: list[bytes] = []

    def first(self, blocks: int, block_rows: int) -> list[bytes]:
        keys = self._keys
        while len(keys) < blocks:
            tokens = self._tokens[len(keys) * block_rows : (len(keys) + 1) * block_rows]
            # As text, since a token is an integer of any size.
            named = (keys[-1] if keys else self._root) + repr(tokens).encode()
            keys.append(hashlib.sha256(named).digest())
        return keys[:blocks]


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


# Templates end a prompt with a few tokens, such as <think>, that the next turn's will lack.
GENERATION_PROMPT = 6


class CacheManager(ABC):
    """One kind of cache on one home."""

    @abstractmethod
    def reusable(self, keys: Sequence[bytes]) -> int:
        """The most of these leading blocks that a new sequence could skip."""

    def admits(self, most_rows: int) -> bool:
        """Whether it can take on one more sequence, which may grow to so many rows."""
        return True

    @abstractmethod
    def open(self, allocation: Allocation, shared_rows: int) -> None:
        """Supplies its first `rows`. An earlier sequence began with `shared_rows` of its tokens."""

    @abstractmethod
    def prepare(self, allocation: Allocation, work: Work) -> None:
        """Adds what the ranks must know for this work, which the allocation already counts."""

    def settle(self, work: Work, *, ran: bool) -> None:  # noqa: B027
        """A prefill's result has come, perhaps after its allocation has closed."""

    def publish(self, allocation: Allocation, rows: int) -> None:  # noqa: B027
        """Later sequences may reuse so many leading rows."""

    def advance(self, allocation: Allocation) -> None:  # noqa: B027
        """More of its rows have settled, and have been published."""

    def close(self, allocation: Allocation) -> None:  # noqa: B027
        """Takes back whatever the allocation holds."""
