"""What a running sequence holds on its home, and the seam for each kind of cache."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.proto.wire_pb2 import Work

# Templates end a prompt with a few tokens, such as <think>, that the next turn's will lack.
GENERATION_PROMPT = 6


class BlockKeys:
    """Names each full block by all the tokens up to its end. Clients cannot make two keys collide.

    Each key is computed once, so `tokens` may grow but not change.
    """

    def __init__(self, tokens: list[int], salt: str) -> None:
        self._tokens = tokens
        # This is another kind of hash than a block's, so that no salt can pose as a prefix.
        self._root = hashlib.blake2s(salt.encode()).digest()
        self._keys: list[bytes] = []

    def first(self, blocks: int, block_rows: int) -> list[bytes]:
        keys = self._keys
        while len(keys) < blocks:
            tokens = self._tokens[len(keys) * block_rows : (len(keys) + 1) * block_rows]
            # Tokens are hashed as text, since a token is an integer of any size.
            named = (keys[-1] if keys else self._root) + repr(tokens).encode()
            keys.append(hashlib.sha256(named).digest())
        return keys[:blocks]


@dataclass(slots=True)
class BlockTable:
    """An allocation's blocks in one cache group. Its numbers are indices in the ranks' table."""

    group: int
    blocks: list[int]  # from `first` on
    first: int = 0  # The blocks before it have left the window.
    sent: int = 0  # The ranks know the entries before it.
    published: int = 0  # The entries before it were offered to the prefix cache.

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def extend(self, blocks: list[int]) -> None:
        self.blocks += blocks

    def cut_back(self, end: int) -> list[int]:
        """Removes and returns the entries from `end` on."""
        removed = self.blocks[end - self.first :]
        del self.blocks[end - self.first :]
        self.sent = min(self.sent, end)
        return removed

    def drop_first(self) -> int:
        self.first += 1
        return self.blocks.pop(0)

    def send(self, slot: int, work: Work) -> None:
        """Adds the entries that the ranks do not know yet to the work."""
        if unsent := self.blocks[self.sent - self.first :]:
            work.blocks.add(slot=slot, group=self.group, first=self.sent, ids=unsent)
            self.sent = self.end

    def take_unpublished(self, end: int) -> dict[int, int]:
        """Returns the blocks before `end` that are new to the prefix cache, by their indices."""
        indices = range(max(self.published, self.first), end)
        self.published = max(self.published, end)
        return {index: self.blocks[index - self.first] for index in indices}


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

    forks: tuple[int, ...] = ()  # rows at which a later prompt is likely to part from it
    tables: dict[int, BlockTable] = field(default_factory=dict)  # by cache group

    @property
    def fewest(self) -> int:
        """The fewest rows that the cache can hold once the plans in flight have run."""
        return self.rows + self.fewest_ahead

    @property
    def furthest(self) -> int:
        """The most rows that it can hold by then."""
        return min(self.row_limit, self.rows + self.fewest_ahead * self.widest)

    @property
    def prefill_left(self) -> int:
        left = self.prefill_end - self.rows - self.fewest_ahead
        return left if left > 0 else 0

    def add_cuts(self, *rows: int) -> None:
        self.cuts += rows

    def add_forks(self, *rows: int) -> None:
        self.forks += rows

    def next_chunk(self, budget: int) -> int:
        start = self.fewest
        return min(self.prefill_left, budget, *(cut - start for cut in self.cuts if cut > start))


class CacheManager(ABC):
    """Manages one kind of cache on one home. Its methods follow an allocation's life."""

    @abstractmethod
    def reusable(self, keys: Sequence[bytes]) -> int:
        """Returns the most of these leading blocks that a new sequence could skip."""

    def admits(self, most_rows: int) -> bool:
        """Tells whether it can take on one more sequence, which may grow to so many rows."""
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
