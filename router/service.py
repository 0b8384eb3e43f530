"""Runs a core and its frontend under a supervisor, through restarts, reloads and the drain.

Ports are optional. Without any, whoever holds the engine calls `Engine.serve` on the same loop.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn, Protocol

from paceline.common.errors import WireError
from paceline.proto import control_pb2
from paceline.proto.control_pb2 import Cause, Fault, Launch, Order, Report, Serving
from paceline.router.core.engine_core import EngineCore
from paceline.router.core.lane import Lane
from paceline.router.frontend.engine import Engine

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 5  # Clients have so long to read the last bytes after a drain.


class Port(Protocol):
    """A server through which clients reach the engine."""

    async def serve(self) -> None:
        """Returns after `stop`, once the open responses have been sent."""

    async def stop(self, grace_seconds: float) -> None: ...

    async def set_ready(self, ready: bool) -> None: ...

    def add_address(self, serving: Serving) -> None: ...


class Service:
    """Obeys the supervisor's orders, and reports when it serves, stalls or has drained."""

    def __init__(
        self,
        core: EngineCore,
        engine: Engine,
        launch: Launch,
        report: Callable[[Report], None],
        ports: Sequence[Port],
    ) -> None:
        self._core, self._engine, self._ports = core, engine, ports
        self._launch, self._report = launch, report

    async def run(self, next_order: Callable[[], Awaitable[Order]]) -> NoReturn:
        await self._engine.start()
        async with asyncio.TaskGroup() as tasks:
            serving = [tasks.create_task(port.serve()) for port in self._ports]
            if serving:
                self._report(Report(listening=True))
            tasks.create_task(self._engine.waker.run())
            if self._launch.model.HasField("speech"):
                tasks.create_task(self._tend_codec())
            ranks = tasks.create_task(self._run_ranks())
            while True:
                order = await next_order()
                if order.HasField("reloaded"):
                    self._core.reloads.finish(order.reloaded)
                    continue
                if not order.HasField("restart"):
                    tasks.create_task(self._drain(order.drain_seconds, serving))
                    continue
                self._core.reloads.note_restart(order)
                ranks.cancel()
                await asyncio.wait([ranks])
                cause = Cause.Name(order.restart.cause).removeprefix("CAUSE_").lower()
                self._core.status.note_restart(cause)
                await self._set_ready(False)
                self._launch.incarnation = order.restart.incarnation + 1
                ranks = tasks.create_task(self._run_ranks())

    async def _run_ranks(self) -> None:
        try:
            await self._core.run_ranks(Lane(self._launch), self._announce)
        except WireError as error:
            incarnation, cause = self._launch.incarnation, control_pb2.CAUSE_STALLED
            fault = Fault(incarnation=incarnation, cause=cause, description=str(error))
            self._report(Report(fault=fault))

    async def _tend_codec(self) -> None:
        async def note(works: bool) -> None:
            self._engine.core.note_codec(works=works)
            await self._set_ready(self._core.status.ready)

        cause = await self._engine.speaker.tend(note)
        self._report(Report(fault=Fault(cause=control_pb2.CAUSE_DIED, description=cause)))

    async def _set_ready(self, ready: bool) -> None:
        for port in self._ports:
            await port.set_ready(ready)

    async def _announce(self) -> None:
        await self._set_ready(self._core.status.ready)
        serving = Serving(limits=self._core.limits, incarnation=self._launch.incarnation)
        info = self._engine.info()
        for port in self._ports:
            port.add_address(serving)
        weights = "weights" if info.quantization == "none" else f"{info.quantization} weights"
        for rank in info.ranks:
            serving.ranks.append(f"{rank.backend}, {rank.weight_bytes / 1e9:.2f} GB of {weights}")
        self._report(Report(serving=serving))

    async def _drain(self, seconds: float, serving: list[asyncio.Task[None]]) -> None:
        self._core.close()
        await self._set_ready(False)
        if cut := await self._core.drain(seconds):
            logger.warning("--drain-timeout has passed", extra={"requests_cut": cut})
        if stopping := [asyncio.create_task(port.stop(_FLUSH_SECONDS)) for port in self._ports]:
            await asyncio.wait([*stopping, *serving], timeout=_FLUSH_SECONDS)
        self._report(Report(drained=True))
