"""The router's side of a reload: it asks the supervisor, and holds the steps until the answer.

Invariant: weights that the supervisor may yet abandon make no token.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from paceline.proto.control_pb2 import CAUSE_RELOAD, Order, Reload, Reloaded, Report
from paceline.router.core.errors import NotReady
from paceline.router.engine.build import build_of
from paceline.router.engine.engine import Engine
from paceline.router.engine.metrics import Served
from paceline.router.scheduling.halt import Halt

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
            if not generation.request.parameters.claimed:
                generation.change_weights(engine.fingerprint)
            elif generation.fingerprint != engine.fingerprint:
                engine.fail(generation, NotReady("the weights changed during the verification"))
