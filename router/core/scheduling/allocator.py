"""Who holds which slots, and what in each home's caches.

Invariant: an allocation is taken whole or not at all, and has one way back. What it held can be
handed out again at once, even with its steps in flight: ranks run plans in order, so the old user's
writes always come before the new user's.
"""

from itertools import count

from paceline.proto.control_pb2 import Limits
from paceline.proto.limits import MAIN_GROUP, cache_groups
from paceline.proto.wire_pb2 import Work
from paceline.router.core.cache.allocation import Allocation, CacheManager
from paceline.router.core.cache.blocks import BlockManager, BlockPool
from paceline.router.core.cache.snapshots import SnapshotManager
from paceline.router.core.cache.windows import WindowManager
from paceline.router.core.scheduling.sequence import Sequence


class _Home:
    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self.blocks = BlockManager(limits.kv_blocks, limits.block_rows)
        self.caches: list[CacheManager] = [self.blocks]
        if limits.snapshots and prefix_cache:
            self.caches.append(SnapshotManager(limits.snapshots, limits.block_rows))
        for number, group in enumerate(cache_groups(limits)):
            if group.window_rows:
                self.caches.append(WindowManager(number, group, limits))

    def has_room(self, sequence: Sequence, reused: list[bytes]) -> bool:
        admitted = all(cache.admits(sequence.max_rows) for cache in self.caches)
        return admitted and self.blocks.has_room(reused, len(sequence.tokens))

    def reusable(self, keys: list[bytes]) -> list[bytes]:
        """The leading keys that every kind of cache can supply."""
        for cache in self.caches:
            keys = keys[: cache.reusable(keys)]
        return keys


class Allocator:
    """Gives a sequence a slot and a home, and speaks for all the kinds of cache there."""

    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self.free_slots = list(reversed(range(limits.max_num_seqs)))
        self._limits, self._prefix_cache = limits, prefix_cache
        self._block_rows, self._homes = limits.block_rows, self._empty_homes()
        self._epochs = count(1)

    @property
    def pools(self) -> list[BlockPool]:
        return [home.blocks.pool for home in self._homes]

    @property
    def usage(self) -> float:
        """The share of all blocks that running sequences hold."""
        size = sum(pool.size for pool in self.pools)
        return (size - sum(pool.available for pool in self.pools)) / (size or 1)

    def empty_caches(self) -> None:
        """Makes them anew, at the limits' sizes. No allocation may be open."""
        self._homes = self._empty_homes()

    def cached_rows(self, sequence: Sequence) -> int:
        """The most that any home could supply now."""
        keys = self._reusable_keys(sequence)
        return max(len(home.reusable(keys)) for home in self._homes) * self._block_rows

    def open(self, sequence: Sequence, loads: dict[int, int]) -> Allocation | None:
        """Room for all the sequence's tokens on one of the homes in `loads`, if one has it.

        `loads` counts the tokens running on each. A cached prefix draws a sequence to its home
        until the load there outweighs the work saved, so a popular prefix spreads.
        """
        if not self.free_slots:
            return None
        tokens, block_rows = len(sequence.tokens), self._block_rows
        keys, candidates = self._reusable_keys(sequence), []
        for home, load in loads.items():
            reused, slot = self._homes[home].reusable(keys), self._free_slot(home)
            if slot is not None and self._homes[home].has_room(sequence, reused):
                rows = len(reused) * block_rows
                candidates.append((tokens - rows + load / 2, home, rows, slot))
        if not candidates:
            return None
        _, home, rows, slot = min(candidates)
        self.free_slots.remove(slot)
        allocation = Allocation(
            slot=slot,
            epoch=next(self._epochs),
            home=home,
            keys=sequence.keys,
            prefill_end=sequence.prefill_end,
            rows=rows,
            row_limit=sequence.prefill_end,
            widest=1 + sequence.request.options.max_drafts,
            most_rows=sequence.max_rows,
        )
        shared_rows = self._homes[home].blocks.reusable(keys) * block_rows
        for cache in self._homes[home].caches:
            cache.open(allocation, shared_rows)
        return allocation

    def grow(self, allocation: Allocation, rows: int) -> int:
        """Reserves room for `rows` rows, or for as many as it can. Returns how many."""
        if rows <= len(allocation.tables[MAIN_GROUP].blocks) * self._block_rows:
            return rows
        return self._homes[allocation.home].blocks.grow(allocation, rows)

    def roll_back(self, allocation: Allocation, rows: int) -> None:
        """Returns the room past `rows`, which was reserved for drafts."""
        self._homes[allocation.home].blocks.roll_back(allocation, rows)

    def prepare(self, allocation: Allocation, work: Work) -> None:
        for cache in self._homes[allocation.home].caches:
            cache.prepare(allocation, work)

    def settle(self, allocation: Allocation, work: Work, *, ran: bool) -> None:
        for cache in self._homes[allocation.home].caches:
            cache.settle(work, ran=ran)

    def publish(self, sequence: Sequence, allocation: Allocation) -> None:
        """Offers later sequences the settled rows of the tokens that the output kept."""
        published = allocation.tables[MAIN_GROUP].published
        if self._prefix_cache and allocation.rows // self._block_rows > published:
            rows = min(allocation.rows, len(sequence.tokens) - 1)
            for cache in self._homes[allocation.home].caches:
                cache.publish(allocation, rows)

    def advance(self, allocation: Allocation) -> None:
        for cache in self._homes[allocation.home].caches:
            cache.advance(allocation)

    def close(self, allocation: Allocation) -> None:
        for cache in self._homes[allocation.home].caches:
            cache.close(allocation)
        self.free_slots.append(allocation.slot)

    def _free_slot(self, home: int) -> int | None:
        ranks, is_tied = self._limits.ranks, self._limits.home_slots
        slots = (slot for slot in reversed(self.free_slots) if not is_tied or slot % ranks == home)
        return next(slots, None)

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        block_rows = self._block_rows
        wanted = sequence.reusable_rows // block_rows if self._prefix_cache else 0
        return sequence.keys.first(wanted, block_rows)

    def _empty_homes(self) -> list[_Home]:
        return [_Home(self._limits, self._prefix_cache) for _ in range(self._limits.ranks)]
