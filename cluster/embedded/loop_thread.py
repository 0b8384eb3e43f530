"""Runs coroutines for callers that block, and whose own thread may have an event loop already.

Invariant: no caller waits for ever. Once the thread has been ended, every call raises the cause.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_SECONDS_TO_CLOSE = 10  # A coroutine may be stuck in a write to a full pipe.


class LoopThread:
    """An event loop on a thread of its own. A caller who leaves, as on Ctrl-C, cancels its call."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()
        self._calls: set[Future[Any]] = set()
        self._held: list[asyncio.Task[None]] = []  # The loop's own references are weak.
        self._cause: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="paceline", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._started(work) as call:
            return call.result()

    def stream(self, items: AsyncGenerator[T]) -> Generator[T]:
        """The items are made whether or not they are read. Closing the generator ends that."""
        made = SimpleQueue[list[T]]()

        async def relay() -> None:
            async with aclosing(items):
                async for item in items:
                    made.put([item])

        with self._started(relay()) as call:
            call.add_done_callback(lambda _: made.put([]))
            while some := made.get():
                yield from some
            call.result()

    def hold(self, context: AbstractAsyncContextManager[T]) -> T:
        """Enters a context, and keeps it until the thread closes. Its failure ends every call."""
        entered = Future[T]()

        async def keep() -> None:
            try:
                async with context as value:
                    entered.set_result(value)
                    await asyncio.Future()
            except Exception as error:
                self.end_calls(error)

        async def enter() -> T:
            self._held.append(asyncio.create_task(keep()))
            return await asyncio.wrap_future(entered)

        return self.run(enter())

    def end_calls(self, cause: BaseException) -> None:
        """Makes every call raise `cause`, now and later. Only the first cause counts."""
        with self._lock:
            self._cause = self._cause or cause
            for call in self._calls:
                call.cancel()

    def close(self) -> None:
        self.end_calls(RuntimeError("the model has been closed"))
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_SECONDS_TO_CLOSE)

    @contextmanager
    def _started(self, work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        with self._lock:
            if self._cause:
                work.close()
                raise self._cause
            self._calls.add(call := asyncio.run_coroutine_threadsafe(work, self._loop))
        try:
            yield call
        except CancelledError as cancelled:
            raise self._cause or cancelled from None
        finally:
            with self._lock:
                call.cancel()
                self._calls.remove(call)

    def _serve(self) -> None:
        # Leaving the runner cancels the tasks that remain, and waits for them.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
