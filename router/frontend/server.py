"""Puts a frontend together from its engine, APIs and ports, and runs it until the drain."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

from starlette.types import ASGIApp

from paceline.proto.control_pb2 import CAUSE_DIED, Fault, Launch, Report, RouterRole, Serving
from paceline.router.frontend.apis.anthropic.routes import AnthropicApi
from paceline.router.frontend.apis.openai.routes import OpenAiApi
from paceline.router.frontend.apis.responses.routes import ResponsesApi
from paceline.router.frontend.apis.training import TrainingApi
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.grpc.server import GrpcServer
from paceline.router.frontend.http.server import HttpApi, HttpServer, route
from paceline.router.frontend.ports import FLUSH_SECONDS, Tally


class Port(Protocol):
    """A server through which clients reach the engine."""

    async def serve(self) -> None:
        """Returns after `stop`, once the open responses have been sent."""

    async def stop(self, grace_seconds: float) -> None: ...

    async def set_ready(self, ready: bool) -> None: ...

    def add_address(self, serving: Serving) -> None: ...


def _apis(engine: Engine) -> list[HttpApi]:
    return [OpenAiApi(engine), ResponsesApi(engine), AnthropicApi(engine)]


def make_app(engine: Engine, role: RouterRole) -> ASGIApp:
    """Returns the HTTP APIs without a socket, for a caller in the same process."""
    return route(engine, role, _apis(engine), admin_apis=())


def open_ports(engine: Engine, launch: Launch) -> list[Port]:
    role = launch.router
    admin_apis = [TrainingApi(engine)] if role.training_routes else []
    return [
        HttpServer(engine, role, _apis(engine), admin_apis, Tally.of(launch, "http")),
        GrpcServer(engine, role, Tally.of(launch, "grpc")),
    ]


class Frontend:
    """Runs an engine and its ports. With no ports, whoever holds the engine calls it directly."""

    def __init__(
        self, engine: Engine, ports: Sequence[Port], report: Callable[[Report], None]
    ) -> None:
        self._engine, self._ports, self._report = engine, ports, report
        self._serving: list[asyncio.Task[None]] = []

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        """Returns once any codec has loaded. The frontend then runs for as long as `tasks` do."""
        await self._engine.start()
        self._serving += [tasks.create_task(port.serve()) for port in self._ports]
        tasks.create_task(self._engine.waker.run())
        tasks.create_task(self._follow_readiness())
        if self._engine.model.HasField("speech"):
            tasks.create_task(self._tend_codec())
        if self._ports:
            self._report(Report(listening=True))

    def add_addresses(self, serving: Serving) -> None:
        for port in self._ports:
            port.add_address(serving)

    async def close_ports(self) -> None:
        if stopping := [asyncio.create_task(port.stop(FLUSH_SECONDS)) for port in self._ports]:
            await asyncio.wait([*stopping, *self._serving], timeout=FLUSH_SECONDS)

    async def _follow_readiness(self) -> NoReturn:
        core, changed = self._engine.core, asyncio.Event()
        core.watch(changed.set)
        while True:
            changed.clear()
            for port in self._ports:
                await port.set_ready(core.ready)
            await changed.wait()

    async def _tend_codec(self) -> None:
        async def note(works: bool) -> None:
            self._engine.core.note_codec(works=works)

        cause = await self._engine.speaker.tend(note)
        self._report(Report(fault=Fault(cause=CAUSE_DIED, description=cause)))
