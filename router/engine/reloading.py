"""The router's side of a reload: it asks the supervisor, and holds the steps until the answer.

Invariant: weights that the supervisor may yet abandon make no token.
"""

import asyncio
from collections.abc import Callable

from paceline.proto.control_pb2 import CAUSE_RELOAD, Order, Reload, Reloaded, Report
from paceline.router.core.errors import NotReady
from paceline.router.engine.engine import Engine
from paceline.router.scheduling.halt import Halt


class Reloads:
    """One at a time."""

    def __init__(self, engine: Engine, report: Callable[[Report], None]) -> None:
        self._engine, self._report = engine, report
        self.weight_version: str | None = None  # the trainer's label
        self._asked: tuple[asyncio.Future[Reloaded], str | None] | None = None

    async def reload(self, folder: str, weight_version: str | None) -> Reloaded:
        self._engine.check_open()
        if self._asked:
            return Reloaded(message="another reload is under way")
        report, answer = Report(reload=Reload(folder=folder)), asyncio.Future[Reloaded]()
        self._asked = answer, weight_version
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
        (answer, weight_version), self._asked = self._asked, None
        if outcome.success:
            self.weight_version = weight_version
        self._carry_requests_over()  # after a failure too: one may have arrived during the trial
        self._engine.scheduler.halts.discard(Halt.RELOAD)
        self._engine.wakeup.set()
        answer.set_result(outcome)

    def _carry_requests_over(self) -> None:
        engine = self._engine
        for generation in engine.open_generations:
            if not generation.request.parameters.claimed:
                generation.change_weights(engine.fingerprint)
            elif generation.fingerprint != engine.fingerprint:
                engine.fail(generation, NotReady("the weights changed during the verification"))
