"""One home rank's snapshots of recurrent state, by the key of the block that each follows.

Invariant: a snapshot is free, being taken, or cached. One that a plan restores can be taken again
at once, as ranks run plans in order and restore before they take.
"""

from collections import OrderedDict
from collections.abc import Sequence


class Snapshots:
    def __init__(self, count: int) -> None:
        self._free = list(range(count))
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def deepest(self, keys: Sequence[bytes]) -> int:
        """How many of these blocks a snapshot covers."""
        return next((n for n in range(len(keys), 0, -1) if keys[n - 1] in self._cached), 0)

    def use(self, key: bytes) -> int:
        self._cached.move_to_end(key)
        return self._cached[key]

    def reserve(self, key: bytes) -> int | None:
        if key in self._cached or not (self._free or self._cached):
            return None
        return self._free.pop() if self._free else self._cached.popitem(last=False)[1]

    def settle(self, snapshot: int, key: bytes, *, taken: bool) -> None:
        if taken and key not in self._cached:
            self._cached[key] = snapshot
        else:
            self._free.append(snapshot)
