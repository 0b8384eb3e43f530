import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_HELPER_THREADS = 4


class OffLoop:
    """Runs work whose time depends on a client's input. No admission waits for bulky work."""

    def __init__(self) -> None:
        self._helpers = ThreadPoolExecutor(_HELPER_THREADS, "helper")
        self._bulk = ThreadPoolExecutor(1, "bulk")

    async def __call__(self, work: Callable[[], T], *, bulky: bool = False) -> T:
        return await asyncio.wrap_future((self._bulk if bulky else self._helpers).submit(work))
