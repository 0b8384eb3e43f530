"""Stops the engine's steps for a trainer: for a pause, or just long enough to reset the caches.

Invariant: a pause only withholds plans, so no step is left open for the step timeout to see.
"""

import asyncio
from collections.abc import Callable
from enum import StrEnum

from paceline.router.core.errors import NotReady
from paceline.router.engine.engine import Engine
from paceline.router.output.generation import Generation
from paceline.router.scheduling.halt import Halt

_POLL_SECONDS = 0.005


class PauseMode(StrEnum):
    """What becomes of the open requests."""

    ABORT = "abort"
    WAIT = "wait"
    KEEP = "keep"


class Pauser:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._caught: list[Generation] | None = None  # those open when the pause began
        self._resetting = asyncio.Lock()

    @property
    def is_paused(self) -> bool:
        return self._caught is not None

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        """A repeated call applies its mode to the same requests, and spares the newcomers."""
        engine, scheduler = self._engine, self._scheduler
        engine.check_open()
        if self._caught is None:
            self._caught = engine.open_generations
            scheduler.admissible = {each for caught in self._caught for each in caught.sequences}
        caught = self._caught

        def still_open() -> set[Generation]:
            return set(engine.open_generations).intersection(caught)

        if mode is PauseMode.KEEP:
            scheduler.halts.add(Halt.PAUSE)
        elif mode is PauseMode.ABORT:
            for generation in still_open():
                engine.abort(generation)
        else:
            self._lift(Halt.PAUSE)

        def is_still() -> bool:
            return not (scheduler.is_stepping or (mode is PauseMode.WAIT and still_open()))

        await _until(lambda: self._caught is not caught or is_still())
        if self._caught is not caught:
            raise NotReady("the server was resumed, or began to shut down, before it had paused")
        if clear_cache and mode is not PauseMode.KEEP:
            await self.reset_caches(even_if_running=True)

    def resume(self) -> None:
        self._caught = self._scheduler.admissible = None
        self._lift(Halt.PAUSE)

    async def reset_caches(self, *, even_if_running: bool) -> bool:
        """Whether it did."""
        scheduler = self._scheduler
        async with self._resetting:
            if scheduler.running and not even_if_running:
                return False
            scheduler.halts.add(Halt.CACHE_RESET)
            try:
                await _until(lambda: not scheduler.is_stepping)
                scheduler.reset_caches()
            finally:
                self._lift(Halt.CACHE_RESET)
        return True

    def _lift(self, halt: Halt) -> None:
        self._scheduler.halts.discard(halt)
        self._engine.wakeup.set()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_SECONDS)
