"""Work whose time depends on a client's input, kept off the event loop.

Invariant: work waits only behind work of its own size class.

Work that may take far longer than its size suggests, as a chat template's nested loops do.

Such work calls `checkpoint` often. Once it overruns, it starts again on a thread of its own, so it
must have no effect before its last checkpoint.

Invariants: slow work holds no thread that other work waits for, all of it together takes at most
half of the interpreter, and it ends at the first checkpoint after its caller has left.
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
from contextvars import ContextVar
from typing import TypeVar

from paceline.router.errors import Overloaded, TooLarge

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


MAX_SLOW_JOBS = 256
# These three are CPU time, so that load alone makes no job slow.
MAX_SECONDS = 60
_USUAL_SECONDS = 0.02
_USUAL_SECONDS_PER_BYTE = 1e-7
_TURN_SECONDS = 0.005


class _Overran(BaseException):
    """It is no Exception, so that the work cannot take it for a fault of its own."""


class _Job:
    def __init__(self) -> None:
        self.abandoned = False
        self.spent = 0.0  # in its turns so far
        self.until = 0.0  # on its thread's clock
        self.when_due: Callable[[_Job], None] = _overrun

    def run(self, work: Callable[[], T], seconds: float) -> T:
        self.until = time.thread_time() + seconds
        token = _running.set(self)
        try:
            return work()
        finally:
            _running.reset(token)


_running: ContextVar[_Job | None] = ContextVar("running", default=None)


def _overrun(job: _Job) -> None:
    raise _Overran


def checkpoint() -> None:
    """Lets the work that is running be paused or ended. Outside `TimedOffLoop` it does nothing."""
    if (job := _running.get()) and (job.abandoned or time.thread_time() > job.until):
        job.when_due(job)


class TimedOffLoop(OffLoop):
    """Slow jobs take turns. The one that has had the least time goes next."""

    def __init__(self) -> None:
        super().__init__()
        self._threads, self._slow_jobs = ThreadPoolExecutor(MAX_SLOW_JOBS, "slow"), 0
        self._waiting: dict[_Job, threading.Event] = {}
        self._has_turn: _Job | None = None
        self._lock = threading.Lock()

    async def __call__(self, work: Callable[[], T], size: int = 0) -> T:
        job, usual = _Job(), _USUAL_SECONDS + size * _USUAL_SECONDS_PER_BYTE

        def attempt() -> list[T]:
            try:
                return [job.run(work, usual)]
            except _Overran:
                return []

        try:
            done = await super().__call__(attempt, size)
            return done[0] if done else await self._slowly(job, work)
        finally:
            job.abandoned = True

    async def _slowly(self, job: _Job, work: Callable[[], T]) -> T:
        if self._slow_jobs == MAX_SLOW_JOBS:
            raise Overloaded(f"{MAX_SLOW_JOBS} slow chats are being rendered; retry later")
        self._slow_jobs += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(self._in_turns, job, work))
        finally:
            self._slow_jobs -= 1

    def _in_turns(self, job: _Job, work: Callable[[], T]) -> T:
        job.when_due = self._end_turn
        self._pass_turn(job, wants_more=True)
        try:
            return job.run(work, _TURN_SECONDS)
        finally:
            self._pass_turn(job, wants_more=False)

    def _end_turn(self, job: _Job) -> None:
        job.spent += _TURN_SECONDS + time.thread_time() - job.until
        if job.abandoned:
            raise _Overran
        if job.spent > MAX_SECONDS:
            raise TooLarge(f"the chat template took over {MAX_SECONDS} seconds", "messages")
        time.sleep(_TURN_SECONDS)
        self._pass_turn(job, wants_more=True)
        job.until = time.thread_time() + _TURN_SECONDS

    def _pass_turn(self, job: _Job, *, wants_more: bool) -> None:
        """Gives up any turn that the job has. If it wants more, this returns with the next."""
        woken = threading.Event()
        with self._lock:
            if wants_more:
                self._waiting[job] = woken
            if self._has_turn in (job, None):
                # An abandoned job needs a turn to end in.
                following = min(
                    self._waiting, key=lambda each: (not each.abandoned, each.spent), default=None
                )
                self._has_turn = following
                if following:
                    self._waiting.pop(following).set()
        if wants_more:
            woken.wait()
