"""Work that may take far longer than its size suggests, as a chat template's nested loops do.

Such work calls `checkpoint` often. Once it overruns, it starts again on a thread of its own, so it
must have no effect before its last checkpoint.

Invariants: slow work holds no thread that other work waits for, all of it together takes at most
half of the interpreter, and it ends at the first checkpoint after its caller has left.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

from paceline.router.core.errors import Overloaded, TooLarge
from paceline.router.core.off_loop import OffLoop

T = TypeVar("T")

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
