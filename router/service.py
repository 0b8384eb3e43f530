"""Runs the core under a supervisor, through restarts, reloads and the drain."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn, Protocol

from paceline.common.errors import WireError
from paceline.proto import control_pb2
from paceline.proto.control_pb2 import Cause, Fault, Launch, Order, Report, Serving
from paceline.router.core.engine_core import EngineCore
from paceline.router.core.lane import Lane
from paceline.router.link import serve_frontends

logger = logging.getLogger(__name__)


class Front(Protocol):
    """What lets requests reach the core: a `Frontend` in this process, or a `Link` to others."""

    async def start(self, tasks: asyncio.TaskGroup) -> None: ...

    def add_addresses(self, serving: Serving) -> None: ...

    async def close_ports(self) -> None: ...


class Link:
    """Serves frontends in other processes. Their ports are the supervisor's business."""

    def __init__(self, core: EngineCore, launch: Launch) -> None:
        self._core, self._folder = core, launch.runtime_folder

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        tasks.create_task(serve_frontends(self._folder, self._core.frontends.connect))

    def add_addresses(self, serving: Serving) -> None:
        pass

    async def close_ports(self) -> None:
        pass


class Service:
    """Obeys the supervisor's orders, and reports when it serves, stalls or has drained."""

    def __init__(
        self, core: EngineCore, front: Front, launch: Launch, report: Callable[[Report], None]
    ) -> None:
        self._core, self._front = core, front
        self._launch, self._report = launch, report

    async def run(self, next_order: Callable[[], Awaitable[Order]]) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            await self._front.start(tasks)
            ranks = tasks.create_task(self._run_ranks())
            while True:
                order = await next_order()
                if order.HasField("reloaded"):
                    self._core.reloads.finish(order.reloaded)
                    continue
                if not order.HasField("restart"):
                    tasks.create_task(self._drain(order.drain_seconds))
                    continue
                self._core.reloads.note_restart(order)
                ranks.cancel()
                await asyncio.wait([ranks])
                cause = Cause.Name(order.restart.cause).removeprefix("CAUSE_").lower()
                self._core.status.note_restart(cause)
                self._launch.incarnation = order.restart.incarnation + 1
                ranks = tasks.create_task(self._run_ranks())

    async def _run_ranks(self) -> None:
        try:
            await self._core.run_ranks(Lane(self._launch), self._announce)
        except WireError as error:
            incarnation, cause = self._launch.incarnation, control_pb2.CAUSE_STALLED
            fault = Fault(incarnation=incarnation, cause=cause, description=str(error))
            self._report(Report(fault=fault))

    async def _announce(self) -> None:
        serving = Serving(limits=self._core.limits, incarnation=self._launch.incarnation)
        self._front.add_addresses(serving)
        rounding = self._launch.model.quantization
        weights = "weights" if rounding == "none" else f"{rounding} weights"
        for rank in self._core.status.ranks:
            serving.ranks.append(f"{rank.backend}, {rank.weight_bytes / 1e9:.2f} GB of {weights}")
        self._report(Report(serving=serving))

    async def _drain(self, seconds: float) -> None:
        if cut := await self._core.drain(seconds):
            logger.warning("--drain-timeout has passed", extra={"requests_cut": cut})
        await self._front.close_ports()
        self._report(Report(drained=True))
