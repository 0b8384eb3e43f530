"""One home's pools of KV blocks, and the prefix cache over them.

Invariant: a block is free, idle (cached and unused) or in use, and exactly one of these. A cached
block is full and is never written again.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from paceline.proto.limits import MAIN_GROUP
from paceline.proto.wire_pb2 import Work
from paceline.router.core.cache.allocation import Allocation, BlockTable, CacheManager


class BlockPool:
    """Counts each block's users, and finds a cached block by its key."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._users = [0] * size
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def usage(self) -> float:
        """The share of its blocks that running sequences hold."""
        return (self.size - self.available) / (self.size or 1)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def cached_prefix(self, keys: Sequence[bytes]) -> list[int]:
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def can_take(self, cached: Sequence[int], fresh: int) -> bool:
        return fresh + sum(block in self._idle for block in cached) <= self.available

    def take(self, cached: Sequence[int], fresh: int) -> list[int]:
        """Shares the `cached` blocks and adds `fresh` ones, evicting idle ones if it must."""
        for block in cached:
            self._idle.pop(block, None)
        blocks = [*cached, *(self._take_one() for _ in range(fresh))]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def give_back(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        # The last block goes first, so that a prefix outlives its continuations.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] > 0:
                continue
            if block in self._key_of:
                self._idle[block] = None
                self._idle.move_to_end(block, last=not evict_first)
            else:
                self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block to later sequences. A twin that came second stays private."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def _take_one(self) -> int:
        if self._free:
            return self._free.pop()
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block


class GroupManager(CacheManager):
    """Manages one cache group: its pool, and each allocation's table in it."""

    def __init__(self, group: int, blocks: int, block_rows: int) -> None:
        self.group, self.pool, self._block_rows = group, BlockPool(blocks), block_rows

    def publish(self, allocation: Allocation, rows: int) -> None:
        full = rows // self._block_rows
        if fresh := allocation.tables[self.group].take_unpublished(full):
            keys = allocation.keys.first(full, self._block_rows, skip=full - len(fresh))
            for block, key in zip(fresh, keys, strict=True):
                self.pool.publish(block, key)

    def close(self, allocation: Allocation) -> None:
        self.pool.give_back(allocation.tables[self.group].blocks)

    def _blocks_for(self, rows: int) -> int:
        return -(-rows // self._block_rows)


class BlockManager(GroupManager):
    """Manages the main group, which keeps every row and so grows with a sequence."""

    def __init__(self, blocks: int, block_rows: int) -> None:
        super().__init__(MAIN_GROUP, blocks, block_rows)

    def reusable(self, keys: Sequence[bytes]) -> int:
        return len(self.pool.cached_prefix(keys))

    def has_room(self, reused: Sequence[bytes], rows: int) -> bool:
        fresh = self._blocks_for(rows) - len(reused)
        return self.pool.can_take(self.pool.cached_prefix(reused), fresh)

    def open(self, allocation: Allocation, shared_rows: int) -> None:
        reused = allocation.keys.first(allocation.rows // self._block_rows, self._block_rows)
        fresh = self._blocks_for(allocation.prefill_end) - len(reused)
        blocks = self.pool.take(self.pool.cached_prefix(reused), fresh)
        allocation.tables[MAIN_GROUP] = BlockTable(MAIN_GROUP, blocks, published=len(reused))

    def grow(self, allocation: Allocation, rows: int) -> int:
        """Reserves room for so many rows, as far as it can. Returns the rows that now have room."""
        table = allocation.tables[MAIN_GROUP]
        if (wanted := self._blocks_for(rows) - table.end) > 0:
            table.extend(self.pool.take([], min(wanted, self.pool.available)))
        return table.end * self._block_rows

    def roll_back(self, allocation: Allocation, rows: int) -> int:
        """Gives back the blocks past so many rows. Returns the rows that still have room."""
        table = allocation.tables[MAIN_GROUP]
        self.pool.give_back(table.cut_back(self._blocks_for(rows)))
        return table.end * self._block_rows

    def prepare(self, allocation: Allocation, work: Work) -> None:
        allocation.tables[MAIN_GROUP].send(allocation.slot, work)
