"""A limit on the bytes of all the requests that one port has open.

Invariant: a small request is never refused for the large ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paceline.router.core.errors import Overloaded
from paceline.router.core.off_loop import SMALL_BYTES

MAX_HELD_BYTES = 512 << 20


class HeldBytes:
    """A request counts until its reply ends, as what was parsed from it lives that long."""

    def __init__(self, released: Callable[[int], None] = lambda size: None) -> None:
        self._released, self._total = released, 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yields what adds to one request's bytes."""
        size = 0

        def add(count: int) -> None:
            nonlocal size
            size, self._total = size + count, self._total + count
            if size > SMALL_BYTES and self._total > MAX_HELD_BYTES:
                raise Overloaded(f"open requests fill {MAX_HELD_BYTES} bytes; retry later")

        try:
            yield add
        finally:
            self._total -= size
            self._released(size)
