"""The blocks of the layers that see only a window, which are a pool of their own.

Invariant: the pool never runs short. An allocation is admitted with a claim on the most blocks
that it can hold, and the rest of the pool has room for the prompts' chunks that are in flight.
"""

from collections.abc import Sequence

from paceline.proto.control_pb2 import Limits
from paceline.proto.limits import blocks_for_chunks, blocks_for_one
from paceline.proto.wire_pb2 import Work
from paceline.router.core.cache.allocation import (
    GENERATION_PROMPT,
    Allocation,
    CacheManager,
    Window,
)
from paceline.router.core.cache.blocks import BlockPool


class WindowManager(CacheManager):
    """A block goes back once no row after the settled ones can see it."""

    def __init__(self, limits: Limits) -> None:
        self.pool, self._limits = BlockPool(limits.window_blocks), limits
        self._block_rows = limits.block_rows
        self._unclaimed = limits.window_blocks - blocks_for_chunks(limits)

    def reusable(self, keys: Sequence[bytes]) -> int:
        """A prefix needs only the window before its end."""
        best = unbroken_from = 0
        for end, key in enumerate(keys, 1):
            if key not in self.pool:
                unbroken_from = end
            if unbroken_from <= self._before(end * self._block_rows).start:
                best = end
        return best

    def admits(self, most_rows: int) -> bool:
        return blocks_for_one(self._limits, most_rows) <= self._unclaimed

    def open(self, allocation: Allocation, shared_rows: int) -> None:
        first, end = (seen := self._before(allocation.rows)).start, seen.stop
        cached = self.pool.cached_prefix(allocation.keys.first(end, self._block_rows)[first:])
        # Where another prompt may start from: as this one did, or as its next turn will.
        forks = allocation.rows, shared_rows, allocation.prefill_end - GENERATION_PROMPT
        allocation.window = Window(first, self.pool.take(cached, 0), first, end, forks)
        self._unclaimed -= blocks_for_one(self._limits, allocation.most_rows)

    def prepare(self, allocation: Allocation, work: Work) -> None:
        window, rows = allocation.window, allocation.fewest if work.prefill_rows else work.row_limit
        window.blocks += self.pool.take([], -(-rows // self._block_rows) - window.end)
        if window.sent < window.end:
            change = work.blocks
            if not work.HasField("blocks"):
                change.slot, change.first = allocation.slot, allocation.blocks_sent
            change.window_first = window.sent
            change.window_ids.extend(window.blocks[window.sent - window.first :])
            window.sent = window.end

    def publish(self, allocation: Allocation, rows: int) -> None:
        window, full = allocation.window, rows // self._block_rows
        keys = allocation.keys.first(full, self._block_rows)
        for index in range(max(window.published, window.first), full):
            self.pool.publish(window.blocks[index - window.first], keys[index])
        window.published = full

    def advance(self, allocation: Allocation) -> None:
        """Most of a prompt's blocks will never start another, so they are evicted first."""
        window = allocation.window
        while window.first < self._before(allocation.rows).start:
            is_wanted = any(window.first in self._before(rows) for rows in window.forks)
            self.pool.give_back([window.blocks.pop(0)], evict_first=not is_wanted)
            window.first += 1

    def close(self, allocation: Allocation) -> None:
        self.pool.give_back(allocation.window.blocks)
        self._unclaimed += blocks_for_one(self._limits, allocation.most_rows)

    def _before(self, rows: int) -> range:
        """The blocks that it takes to go on from the last whole one among so many rows."""
        size, end = self._block_rows, rows // self._block_rows
        return range(max(end * size + 1 - self._limits.window_rows, 0) // size, end)
