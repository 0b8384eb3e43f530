"""Work whose time depends on a client's input, kept off the event loop.

Invariant: work waits only behind work of its own size class.
"""

import asyncio
import ctypes
import gc
import platform
import time
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

SMALL_BYTES = 32 << 10
_MEDIUM_BYTES = 512 << 10
LARGE_BYTES = 8 << 20
# Large jobs go one at a time, as tokenising takes 200 bytes of memory for each byte of text.
_THREADS = {"small": 4, "medium": 2, "large": 1, "huge": 1}
_TIDY_SECONDS = 2
_PAUSE_SECONDS = 0.02


def _return_memory() -> None:
    """A refusal's traceback holds its request in a cycle, and glibc keeps the pages once freed."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class OffLoop:
    def __init__(self) -> None:
        self._pools = [ThreadPoolExecutor(count, name) for name, count in _THREADS.items()]
        self._tidying: asyncio.TimerHandle | None = None

    async def __call__(self, work: Callable[[], T], size: int = 0) -> T:
        """`size` is about how many bytes the work reads or writes."""
        pool = self._pools[bisect_left((SMALL_BYTES, _MEDIUM_BYTES, LARGE_BYTES), size)]
        if size > _MEDIUM_BYTES:
            # Each of its calls holds the interpreter for milliseconds, and the loop needs it many
            # times for one token. So the loop catches up between two of them.
            pool.submit(time.sleep, _PAUSE_SECONDS)
        try:
            return await asyncio.wrap_future(pool.submit(work))
        finally:
            self.tidy_after(size)

    def tidy_after(self, size: int) -> None:
        """The memory that something of this size took goes back to the system soon."""
        if size > _MEDIUM_BYTES and self._tidying is None:
            self._tidying = asyncio.get_running_loop().call_later(_TIDY_SECONDS, self._tidy)

    def _tidy(self) -> None:
        self._tidying = None
        self._pools[-1].submit(_return_memory)
