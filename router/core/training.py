"""What a trainer may do to a running core: pause it, reset its caches and reload its weights.

Invariants:
- A pause only withholds plans, so no step is left open for the step timeout to see.
- Weights that the supervisor may yet abandon make no token.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from paceline.proto.control_pb2 import CAUSE_RELOAD, Order, Reload, Reloaded, Report
from paceline.router.core.jobs import Job, WaitingRoom
from paceline.router.core.scheduling.scheduler import Halt, Scheduler
from paceline.router.core.status import Served, Status
from paceline.router.errors import NotReady
from paceline.router.request import PauseMode

_POLL_SECONDS = 0.005
_LONGEST_LABEL = 128


class Pauser:
    """Stops the steps for a pause, or for just long enough to reset the caches."""

    def __init__(
        self, status: Status, scheduler: Scheduler, room: WaitingRoom, wakeup: asyncio.Event
    ) -> None:
        self._status, self._scheduler, self._room, self._wakeup = status, scheduler, room, wakeup
        self._caught: list[Job] | None = None  # These were open when the pause began.
        self._resetting = asyncio.Lock()

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        """A repeated call applies its mode to the same requests, and spares the newcomers."""
        scheduler = self._scheduler
        if self._caught is None:
            self._caught = self._room.open_jobs
            scheduler.admit_only(each for job in self._caught for each in job.sequences)
            self._status.note_pause(is_paused=True)
        caught = self._caught
        if mode is PauseMode.KEEP:
            scheduler.halt(Halt.PAUSE)
        elif mode is PauseMode.ABORT:
            for job in caught:
                if job.is_open:
                    job.abort()
        else:
            self._lift(Halt.PAUSE)

        def is_still() -> bool:
            is_waiting = mode is PauseMode.WAIT and any(job.is_open for job in caught)
            return not (scheduler.is_stepping or is_waiting)

        await _until(lambda: self._caught is not caught or is_still())
        if self._caught is not caught:
            raise NotReady("the server was resumed, or began to shut down, before it had paused")
        if clear_cache and mode is not PauseMode.KEEP:
            await self.reset_caches(even_if_running=True)

    def resume(self) -> None:
        self._caught = None
        self._status.note_pause(is_paused=False)
        self._scheduler.admit_all()
        self._lift(Halt.PAUSE)

    async def reset_caches(self, *, even_if_running: bool) -> bool:
        """Returns whether it did."""
        scheduler = self._scheduler
        async with self._resetting:
            if scheduler.running and not even_if_running:
                return False
            scheduler.halt(Halt.CACHE_RESET)
            try:
                await _until(lambda: not scheduler.is_stepping)
                scheduler.reset_caches()
            finally:
                self._lift(Halt.CACHE_RESET)
        return True

    def _lift(self, halt: Halt) -> None:
        self._scheduler.lift(halt)
        self._wakeup.set()


class _Asked(NamedTuple):
    """A reload that the supervisor has yet to answer."""

    answer: asyncio.Future[Reloaded]
    weight_version: str | None
    served_before: Served


class Reloads:
    """Asks the supervisor for one reload at a time, and holds the steps until it answers."""

    def __init__(
        self,
        status: Status,
        scheduler: Scheduler,
        room: WaitingRoom,
        wakeup: asyncio.Event,
        report: Callable[[Report], None],
    ) -> None:
        self._status, self._scheduler, self._room = status, scheduler, room
        self._wakeup, self._report = wakeup, report
        self._asked: _Asked | None = None

    async def reload(self, folder: str, weight_version: str | None) -> Reloaded:
        if self._asked:
            return Reloaded(message="another reload is under way")
        report, answer = Report(reload=Reload(folder=folder)), asyncio.Future[Reloaded]()
        self._asked = _Asked(answer, weight_version, self.served())
        self._report(report)
        return await answer

    def note_restart(self, order: Order) -> None:
        """Call it before the ranks are given up, so that a reload is blamed on no request."""
        self._status.note_weights(order.model)
        if order.restart.cause == CAUSE_RELOAD:
            self._scheduler.halt(Halt.RELOAD)

    def finish(self, outcome: Reloaded) -> None:
        assert self._asked
        asked, self._asked = self._asked, None
        if outcome.success:
            self._status.note_weight_version(asked.weight_version)
        # A failure changes the weights too, for a request that arrived during the trial.
        for job in self._room.open_jobs:
            job.change_weights(self._status.fingerprint)
        self._scheduler.lift(Halt.RELOAD)
        self._wakeup.set()
        asked.answer.set_result(outcome)

    def served(self) -> Served:
        """Weights on trial are not named, as they have made no token."""
        if self._asked:
            return self._asked.served_before
        return Served(
            **self._status.build,
            system_fingerprint=self._status.fingerprint,
            weight_version=(self._status.weight_version or "")[:_LONGEST_LABEL],
        )


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_SECONDS)
