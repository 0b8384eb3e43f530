"""Keeps work whose time depends on a client's input off the event loop.

Work runs in a pool of threads for its size. Some takes far longer than its size suggests, as a chat
template's nested loops do. Such work calls `checkpoint` often. Once it overruns it is *slow*, and
starts again on a thread of its own, so it must have no effect before its last checkpoint.

Invariants: work waits only behind work of its own size class. Slow work holds no thread that other
work waits for, all of it together takes at most half of the interpreter, and it ends at the first
checkpoint after its caller has left.
"""

import asyncio
import ctypes
import gc
import platform
import threading
import time
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

from paceline.router.errors import Overloaded, TooLarge

T = TypeVar("T")

ON_LOOP_BYTES = 4 << 10
SMALL_BYTES = 32 << 10
_MEDIUM_BYTES = 512 << 10
LARGE_BYTES = 8 << 20
# Large jobs go one at a time, as tokenising takes 200 bytes of memory for each byte of text.
_THREADS = {"small": 4, "medium": 2, "large": 1, "huge": 1}
_TIDY_SECONDS = 2
_PAUSE_SECONDS = 0.02

MAX_SLOW_JOBS = 256
# These count CPU time, so that load alone makes no job slow.
MAX_SECONDS = 60
USUAL_SECONDS = 0.02
_USUAL_SECONDS_PER_BYTE = 1e-7
_TURN_SECONDS = 0.005

_running: ContextVar["_Job | None"] = ContextVar("running", default=None)


class OffLoop:
    """Runs a function on another thread: `await off_loop(work, size)`."""

    def __init__(self) -> None:
        self._pools = [ThreadPoolExecutor(count, name) for name, count in _THREADS.items()]
        self._slow_pool, self._slow_jobs = ThreadPoolExecutor(MAX_SLOW_JOBS, "slow"), 0
        self._turns = _Turns()
        self._tidying: asyncio.TimerHandle | None = None

    async def __call__(self, work: Callable[[], T], size: int = 0) -> T:
        """`size` is about how many bytes the work reads or writes."""
        job = _Job(self._turns)
        try:
            with suppress(_Overran):
                return await self._run_by_size(job, work, size)
            return await self._run_slowly(job, work)
        finally:
            job.abandon()

    async def unless_small(self, work: Callable[[], T], size: int) -> T:
        """Is for work whose time follows from its size. A little costs less than a thread would."""
        return work() if size <= ON_LOOP_BYTES else await self(work, size)

    def tidy_after(self, size: int) -> None:
        """The memory that something of this size took goes back to the system soon."""
        if size > _MEDIUM_BYTES and self._tidying is None:
            self._tidying = asyncio.get_running_loop().call_later(_TIDY_SECONDS, self._tidy)

    async def _run_by_size(self, job: "_Job", work: Callable[[], T], size: int) -> T:
        pool = self._pools[bisect_left((SMALL_BYTES, _MEDIUM_BYTES, LARGE_BYTES), size)]
        if size > _MEDIUM_BYTES:
            # Each of its calls holds the interpreter for milliseconds, and the loop needs it many
            # times for one token. So the loop catches up between two of them.
            pool.submit(time.sleep, _PAUSE_SECONDS)
        try:
            return await asyncio.wrap_future(pool.submit(job.run, work, _usual_seconds(size)))
        finally:
            self.tidy_after(size)

    async def _run_slowly(self, job: "_Job", work: Callable[[], T]) -> T:
        if self._slow_jobs == MAX_SLOW_JOBS:
            raise Overloaded(f"{MAX_SLOW_JOBS} slow chats are being rendered; retry later")
        self._slow_jobs += 1
        try:
            return await asyncio.wrap_future(self._slow_pool.submit(job.run_in_turns, work))
        finally:
            self._slow_jobs -= 1

    def _tidy(self) -> None:
        self._tidying = None
        self._pools[-1].submit(_return_memory)


class OnLoop(OffLoop):
    """Is for an engine in its only client's process, where nobody else waits for the loop.

    Only slow work goes to a thread, so that it can be left. The process's memory is not tidied.
    """

    def tidy_after(self, size: int) -> None:
        pass

    async def _run_by_size(self, job: "_Job", work: Callable[[], T], size: int) -> T:
        return job.run(work, _usual_seconds(size))


def _usual_seconds(size: int) -> float:
    return USUAL_SECONDS + size * _USUAL_SECONDS_PER_BYTE


def checkpoint() -> None:
    """Lets the work that is running be paused or ended. Outside `OffLoop` it does nothing."""
    if job := _running.get():
        job.checkpoint()


class _Overran(BaseException):
    """This is no Exception, so that the work cannot take it for a fault of its own."""


class _Job:
    """Times one piece of work, and stops or pauses it at its checkpoints."""

    def __init__(self, turns: "_Turns") -> None:
        self.abandoned = False
        self.spent = 0.0  # in its turns so far
        self._turns, self._is_slow = turns, False
        self._until = 0.0  # on its thread's clock

    def run(self, work: Callable[[], T], seconds: float) -> T:
        self._until = time.thread_time() + seconds
        token = _running.set(self)
        try:
            return work()
        finally:
            _running.reset(token)

    def run_in_turns(self, work: Callable[[], T]) -> T:
        self._is_slow = True
        self._turns.wait(self)
        try:
            return self.run(work, _TURN_SECONDS)
        finally:
            self._turns.leave(self)

    def abandon(self) -> None:
        self.abandoned = True

    def checkpoint(self) -> None:
        if self.abandoned:
            raise _Overran
        if (late := time.thread_time() - self._until) <= 0:
            return
        if not self._is_slow:
            raise _Overran
        self.spent += _TURN_SECONDS + late
        if self.spent > MAX_SECONDS:
            raise TooLarge(f"the chat template took over {MAX_SECONDS} seconds", "messages")
        time.sleep(_TURN_SECONDS)
        self._turns.wait(self)
        self._until = time.thread_time() + _TURN_SECONDS


class _Turns:
    """Lets one slow job run at a time. The one that has had the least time goes next."""

    def __init__(self) -> None:
        self._waiting: dict[_Job, threading.Event] = {}
        self._has_turn: _Job | None = None
        self._lock = threading.Lock()

    def wait(self, job: _Job) -> None:
        """Gives up any turn that the job has, and returns with its next."""
        woken = threading.Event()
        with self._lock:
            self._waiting[job] = woken
            self._pass_on(job)
        woken.wait()

    def leave(self, job: _Job) -> None:
        with self._lock:
            self._pass_on(job)

    def _pass_on(self, job: _Job) -> None:
        if self._has_turn in (job, None):
            # An abandoned job needs a turn to end in.
            self._has_turn = min(
                self._waiting, key=lambda each: (not each.abandoned, each.spent), default=None
            )
            if self._has_turn:
                self._waiting.pop(self._has_turn).set()


def _return_memory() -> None:
    """A refusal's traceback holds its request in a cycle, and glibc keeps the pages once freed."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
