"""One home rank's snapshots of recurrent state, by the key of the block that each follows.

Invariant: a snapshot is free, being taken, or cached. One that a plan restores can be taken again
at once, as ranks run plans in order and restore before they take.
"""

from collections import OrderedDict
from collections.abc import Sequence

from paceline.proto.wire_pb2 import Work
from paceline.router.core.cache.allocation import GENERATION_PROMPT, Allocation, CacheManager


class SnapshotManager(CacheManager):
    """Recurrent state cannot be cut back, so a prefix is reused only as far as a snapshot."""

    def __init__(self, count: int, block_rows: int) -> None:
        self._block_rows = block_rows
        self._free = list(range(count))
        self._restoring: dict[int, int] = {}  # the snapshot that a slot's first chunk starts from
        self._taking: dict[int, bytes] = {}
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def reusable(self, keys: Sequence[bytes]) -> int:
        return next((n for n in range(len(keys), 0, -1) if keys[n - 1] in self._cached), 0)

    def open(self, allocation: Allocation, shared_rows: int) -> None:
        if allocation.rows:
            key = self._key_at(allocation, allocation.rows)
            self._cached.move_to_end(key)
            self._restoring[allocation.slot] = self._cached[key]
        # Chunks end where it parts from an earlier prompt, and where its next turn can start.
        last = (allocation.prefill_end - GENERATION_PROMPT) // self._block_rows
        allocation.add_cuts(shared_rows, last * self._block_rows)

    def prepare(self, allocation: Allocation, work: Work) -> None:
        if allocation.slot in self._restoring:
            work.restore = self._restoring.pop(allocation.slot)
        if work.prefill_rows and allocation.fewest in allocation.cuts:
            key = self._key_at(allocation, allocation.fewest)
            if key not in self._cached and (self._free or self._cached):
                work.snapshot = self._free.pop() if self._free else self._evict()
                self._taking[work.snapshot] = key

    def settle(self, work: Work, *, ran: bool) -> None:
        if not work.HasField("snapshot"):
            return
        key = self._taking.pop(work.snapshot)
        if ran and key not in self._cached:
            self._cached[key] = work.snapshot
        else:
            self._free.append(work.snapshot)

    def close(self, allocation: Allocation) -> None:
        self._restoring.pop(allocation.slot, None)

    def _evict(self) -> int:
        _, snapshot = self._cached.popitem(last=False)
        return snapshot

    def _key_at(self, allocation: Allocation, rows: int) -> bytes:
        return allocation.keys.first(rows // self._block_rows, self._block_rows)[-1]
