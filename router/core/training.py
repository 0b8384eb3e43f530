"""What a trainer may do to a running engine: pause it, reset its caches and reload its weights.

Stops the engine's steps for a trainer: for a pause, or just long enough to reset the caches.

Invariant: a pause only withholds plans, so no step is left open for the step timeout to see.

The router's side of a reload: it asks the supervisor, and holds the steps until the answer.

Invariant: weights that the supervisor may yet abandon make no token.
"""

import asyncio
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from paceline.proto.control_pb2 import CAUSE_RELOAD, Order, Reload, Reloaded, Report
from paceline.router.core.metrics import Served
from paceline.router.core.scheduling.scheduler import Halt
from paceline.router.core.status import build_of
from paceline.router.errors import NotReady
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.output.generation import Generation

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


_LONGEST_LABEL = 128


class _Asked(NamedTuple):
    answer: asyncio.Future[Reloaded]
    weight_version: str | None
    served_before: Served


class Reloads:
    """One at a time."""

    def __init__(self, engine: Engine, report: Callable[[Report], None]) -> None:
        self._engine, self._report = engine, report
        self.weight_version: str | None = None  # the trainer's label
        self._asked: _Asked | None = None
        engine.metrics.served = self._served

    async def reload(self, folder: str, weight_version: str | None) -> Reloaded:
        self._engine.check_open()
        if self._asked:
            return Reloaded(message="another reload is under way")
        report, answer = Report(reload=Reload(folder=folder)), asyncio.Future[Reloaded]()
        self._asked = _Asked(answer, weight_version, self._served())
        self._report(report)
        return await asyncio.shield(answer)  # it goes on if its client leaves

    def note_restart(self, order: Order) -> None:
        """Before the ranks are given up."""
        model = self._engine.model
        model.digest, model.revision = order.model.digest, order.model.revision
        if order.restart.cause == CAUSE_RELOAD:
            self._engine.scheduler.halts.add(Halt.RELOAD)

    def finish(self, outcome: Reloaded) -> None:
        assert self._asked
        asked, self._asked = self._asked, None
        if outcome.success:
            self.weight_version = asked.weight_version
        self._carry_requests_over()  # after a failure too: one may have arrived during the trial
        self._engine.scheduler.halts.discard(Halt.RELOAD)
        self._engine.wakeup.set()
        asked.answer.set_result(outcome)

    def _served(self) -> Served:
        """Weights on trial are not named, as they have made no token."""
        if self._asked:
            return self._asked.served_before
        return Served(
            **build_of(self._engine.model),
            system_fingerprint=self._engine.fingerprint,
            weight_version=(self.weight_version or "")[:_LONGEST_LABEL],
        )

    def _carry_requests_over(self) -> None:
        engine = self._engine
        for generation in engine.open_generations:
            if not generation.request.parameters.expected_tokens:
                generation.change_weights(engine.fingerprint)
            elif generation.fingerprint != engine.fingerprint:
                engine.fail(generation, NotReady("the weights changed during the verification"))
