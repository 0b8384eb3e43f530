"""Each allocation's table of KV blocks."""

from collections.abc import Sequence

from paceline.proto.wire_pb2 import BlockChange, Work
from paceline.router.cache.allocation import Allocation
from paceline.router.cache.manager import CacheManager
from paceline.router.cache.pool import BlockPool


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
