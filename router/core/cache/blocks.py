"""One home's KV blocks, the prefix cache over them, and each allocation's table.

One home rank's KV blocks, and the prefix cache over them.

Invariant: a block is free, idle (cached and unused) or in use, and exactly one of these. A cached
block is full and is never written again.

Each allocation's table of KV blocks.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from paceline.proto.wire_pb2 import BlockChange, Work
from paceline.router.core.cache.allocation import Allocation, CacheManager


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
        # Last block first, so that a prefix outlives its continuations.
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


class BlockManager(CacheManager):
    """Keys and values for every row, so the one cache that grows with a sequence."""

    def __init__(self, blocks: int, block_rows: int) -> None:
        self.pool, self._block_rows = BlockPool(blocks), block_rows

    def reusable(self, keys: Sequence[bytes]) -> int:
        return len(self.pool.cached_prefix(keys))

    def has_room(self, reused: Sequence[bytes], rows: int) -> bool:
        fresh = self._blocks_for(rows) - len(reused)
        return self.pool.can_take(self.pool.cached_prefix(reused), fresh)

    def open(self, allocation: Allocation, shared_rows: int) -> None:
        reused = allocation.keys.first(allocation.rows // self._block_rows, self._block_rows)
        fresh = self._blocks_for(allocation.prefill_end) - len(reused)
        allocation.blocks = self.pool.take(self.pool.cached_prefix(reused), fresh)
        allocation.published = len(reused)

    def grow(self, allocation: Allocation, rows: int) -> int:
        wanted = self._blocks_for(rows) - len(allocation.blocks)
        if wanted > 0:
            allocation.blocks += self.pool.take([], min(wanted, self.pool.available))
        return min(rows, len(allocation.blocks) * self._block_rows)

    def roll_back(self, allocation: Allocation, rows: int) -> None:
        keep = self._blocks_for(rows)
        self.pool.give_back(allocation.blocks[keep:])
        del allocation.blocks[keep:]
        allocation.blocks_sent = min(allocation.blocks_sent, keep)

    def prepare(self, allocation: Allocation, work: Work) -> None:
        if (first := allocation.blocks_sent) < len(allocation.blocks):
            unsent = allocation.blocks[first:]
            work.blocks.CopyFrom(BlockChange(slot=allocation.slot, first=first, ids=unsent))
            allocation.blocks_sent = len(allocation.blocks)

    def publish(self, allocation: Allocation, rows: int) -> None:
        if (full := rows // self._block_rows) > allocation.published:
            keys = allocation.keys.first(full, self._block_rows)
            for index in range(allocation.published, full):
                self.pool.publish(allocation.blocks[index], keys[index])
            allocation.published = full

    def close(self, allocation: Allocation) -> None:
        self.pool.give_back(allocation.blocks)

    def _blocks_for(self, rows: int) -> int:
        return -(-rows // self._block_rows)
