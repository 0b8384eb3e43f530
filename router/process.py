"""The router process: one event loop for the APIs, the lane and the supervisor's orders."""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable
from typing import NoReturn

import uvloop

from paceline.proto import control_pb2
from paceline.proto.control_pb2 import Cause, Fault, Launch, Order, Report, Serving
from paceline.proto.system.errors import WireError
from paceline.router.api.grpc_server import GrpcServer
from paceline.router.api.http_server import HttpServer
from paceline.router.engine.engine import Engine

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 5  # for clients to read the last bytes after a drain


def run_router(
    launch: Launch, report: Callable[[Report], None], next_order: Callable[[], Order]
) -> None:
    # A helper thread that renders a long chat must hand the interpreter back to the loop often.
    sys.setswitchinterval(0.0002)

    async def serve() -> None:
        await _Router(launch, report).serve(next_order)

    # Not uvloop.run, which after an error would wait for the thread that waits for orders.
    uvloop.new_event_loop().run_until_complete(serve())


class _Router:
    def __init__(self, launch: Launch, report: Callable[[Report], None]) -> None:
        self._launch, self._report, self._engine = launch, report, Engine(launch)
        self._http = HttpServer(self._engine, launch.router)
        self._grpc = GrpcServer(self._engine, launch.router)

    async def serve(self, next_order: Callable[[], Order]) -> NoReturn:
        await self._engine.start()
        await self._grpc.start()
        gc.freeze()  # or full collections would walk every imported object in mid-stream
        async with asyncio.TaskGroup() as tasks:
            http = tasks.create_task(self._http.serve())
            tasks.create_task(self._engine.wake_readers())
            ranks = tasks.create_task(self._run_ranks())
            while True:
                order = await asyncio.to_thread(next_order)
                if not order.HasField("restart"):
                    tasks.create_task(self._drain(order.drain_seconds, http))
                    continue
                ranks.cancel()
                await asyncio.wait([ranks])
                cause = Cause.Name(order.restart.cause).removeprefix("CAUSE_").lower()
                self._engine.state.restarts[cause] += 1
                await self._grpc.set_ready(False)
                self._launch.incarnation = order.restart.incarnation + 1
                ranks = tasks.create_task(self._run_ranks())

    async def _run_ranks(self) -> None:
        try:
            await self._engine.run_ranks(self._launch, self._announce)
        except WireError as error:
            fault = Fault(incarnation=self._launch.incarnation, description=str(error))
            fault.cause = control_pb2.CAUSE_STALLED
            self._report(Report(fault=fault))

    async def _announce(self) -> None:
        await self._grpc.set_ready(self._engine.ready)
        serving = Serving(grpc_address=self._grpc.address, http_address=self._http.address)
        serving.limits.CopyFrom(self._launch.limits)
        info = self._engine.info()
        weights = "weights" if info.quantization == "none" else f"{info.quantization} weights"
        for rank in info.ranks:
            serving.ranks.append(f"{rank.backend}, {rank.weight_bytes / 1e9:.2f} GB of {weights}")
        self._report(Report(serving=serving))

    async def _drain(self, seconds: float, http: asyncio.Task[None]) -> None:
        await self._grpc.set_ready(False)
        if cut := await self._engine.drain(seconds):
            logger.warning("--drain-timeout has passed", extra={"requests_cut": cut})
        self._http.stop()
        ports = [http, asyncio.ensure_future(self._grpc.stop(_FLUSH_SECONDS))]
        await asyncio.wait(ports, timeout=_FLUSH_SECONDS)
        self._report(Report(drained=True))
