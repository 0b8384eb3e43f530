"""Who holds which slots and blocks.

Invariant: a lease is taken whole or not at all, and has one way back. What it held can be handed
out again at once, even with its steps in flight: ranks run plans in order, so the old user's
writes always come before the new user's.
"""

from itertools import count

from paceline.proto.control_pb2 import Limits
from paceline.router.cache.blocks import BlockPool
from paceline.router.cache.snapshots import Snapshots
from paceline.router.scheduling.sequence import Lease, Sequence

# Templates end a prompt with a few tokens, such as <think>, that the next turn's will lack.
_GENERATION_PROMPT = 6


class Leases:
    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self.pools = [BlockPool(limits.kv_blocks) for _ in range(limits.ranks)]
        self.free_slots = list(reversed(range(limits.max_num_seqs)))
        self._block_rows = limits.block_rows
        self._prefix_cache = prefix_cache
        self._snapshot_count = limits.snapshots
        self.snapshots = [Snapshots(limits.snapshots) for _ in self.pools]
        self._epochs = count(1)

    @property
    def usage(self) -> float:
        """The share of all blocks that running sequences hold."""
        size = sum(pool.size for pool in self.pools)
        return (size - sum(pool.available for pool in self.pools)) / (size or 1)

    def empty_pools(self, blocks: int) -> None:
        """For ranks that have just started. No lease may be open."""
        self.pools = [BlockPool(blocks) for _ in self.pools]
        self.snapshots = [Snapshots(self._snapshot_count) for _ in self.pools]

    def open(self, sequence: Sequence, loads: dict[int, int]) -> Lease | None:
        """Blocks for all the sequence's tokens on one of the homes in `loads`, if one has room.

        `loads` counts the tokens running on each. A cached prefix draws a sequence to its home
        until the load there outweighs the work saved, so a popular prefix spreads.
        """
        if not self.free_slots:
            return None
        tokens = len(sequence.tokens)
        reusable = sequence.reusable_rows // self._block_rows if self._prefix_cache else 0
        keys = sequence.block_keys(reusable, self._block_rows)
        offers = []
        for home, load in loads.items():
            cached = self.pools[home].cached_prefix(keys)
            shared = len(cached)
            if self._snapshot_count:  # recurrent state must be restored too
                del cached[self.snapshots[home].deepest(keys[:shared]) :]
            fresh = self._blocks_for(tokens) - len(cached)
            if self.pools[home].can_take(cached, fresh):
                offers.append((fresh * self._block_rows + load / 2, home, cached, fresh, shared))
        if not offers:
            return None
        _, home, cached, fresh, shared = min(offers)
        lease = Lease(
            slot=self.free_slots.pop(),
            epoch=next(self._epochs),
            home=home,
            blocks=self.pools[home].take(cached, fresh),
            prefill_end=tokens,
            rows=len(cached) * self._block_rows,
            published=len(cached),
            row_limit=tokens,
            widest=1 + sequence.request.options.max_drafts,
        )
        if self._snapshot_count and self._prefix_cache:
            lease.restore = self.snapshots[home].use(keys[len(cached) - 1]) if cached else None
            # Where it parts from an earlier prompt, and where the next turn can go on from.
            last = (tokens - _GENERATION_PROMPT) // self._block_rows
            lease.cuts = shared * self._block_rows, last * self._block_rows
        return lease

    def reserve_snapshot(
        self, sequence: Sequence, lease: Lease, rows: int
    ) -> tuple[int, bytes] | None:
        """For a chunk that ends at `rows`."""
        if rows not in lease.cuts:
            return None
        key = sequence.block_keys(rows // self._block_rows, self._block_rows)[-1]
        snapshot = self.snapshots[lease.home].reserve(key)
        return None if snapshot is None else (snapshot, key)

    def close(self, lease: Lease) -> None:
        self.pools[lease.home].give_back(lease.blocks)
        self.free_slots.append(lease.slot)

    def reserved_rows(self, lease: Lease) -> int:
        return len(lease.blocks) * self._block_rows

    def grow(self, lease: Lease, rows: int) -> bool:
        """Reserves blocks for `rows` rows, or as many as are left. Says whether they sufficed."""
        pool, wanted = self.pools[lease.home], self._blocks_for(rows) - len(lease.blocks)
        if wanted > 0:
            lease.blocks += pool.take([], min(wanted, pool.available))
        return self.reserved_rows(lease) >= rows

    def roll_back(self, lease: Lease, rows: int) -> None:
        """Returns the blocks past `rows`, which were reserved for drafts."""
        keep = self._blocks_for(rows)
        self.pools[lease.home].give_back(lease.blocks[keep:])
        del lease.blocks[keep:]
        lease.blocks_sent = min(lease.blocks_sent, keep)

    def publish(self, sequence: Sequence, lease: Lease) -> None:
        """Caches the blocks that are now full of settled tokens that the reply kept."""
        full = min(lease.rows, len(sequence.tokens) - 1) // self._block_rows
        if self._prefix_cache and full > lease.published:
            keys = sequence.block_keys(full, self._block_rows)
            for index in range(lease.published, full):
                self.pools[lease.home].publish(lease.blocks[index], keys[index])
            lease.published = full

    def _blocks_for(self, rows: int) -> int:
        return -(-rows // self._block_rows)
