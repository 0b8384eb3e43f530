"""A limit on the bytes of all the requests that one port has open.

Invariant: a small request is never refused for the large ones, and huge ones leave those room.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paceline.router.core.errors import Overloaded
from paceline.router.core.off_loop import LARGE_BYTES, SMALL_BYTES

MAX_HELD_BYTES = 512 << 20
MAX_HELD_WITH_HUGE = 448 << 20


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
            most = MAX_HELD_WITH_HUGE if size > LARGE_BYTES else MAX_HELD_BYTES
            if size > SMALL_BYTES and self._total > most:
                raise Overloaded(f"open requests fill {most} bytes; retry later")

        try:
            yield add
        finally:
            self._total -= size
            self._released(size)
