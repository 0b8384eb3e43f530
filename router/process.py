"""Wires up the router's process, and those of its frontends. Each has one event loop.

A frontend's modules are imported only where one runs, as they are most of a start's time.
"""

import asyncio
import gc
import sys
from collections.abc import Callable, Coroutine
from typing import NoReturn

import uvloop

from paceline.common.errors import WireError
from paceline.common.processes import HEARTBEAT_SECONDS
from paceline.proto.control_pb2 import Launch, Order, Report
from paceline.router.client import CoreClient, connect
from paceline.router.core.engine_core import EngineCore
from paceline.router.service import Front, Link, Service

Reporter = Callable[[Report], None]


def run_router(launch: Launch, report: Reporter, next_order: Callable[[], Order]) -> None:
    async def serve() -> None:
        core = EngineCore(launch, report)
        if launch.router.frontend_processes or launch.router.embedded:
            front: Front = Link(core, launch)
        else:
            front = _frontend(CoreClient(launch, core.frontends.connect), launch, report)
        gc.freeze()  # Full collections would otherwise walk every imported object in mid-stream.
        await Service(core, front, launch, report).run(lambda: asyncio.to_thread(next_order))

    _run(serve())


def run_frontend(launch: Launch, report: Reporter, next_order: Callable[[], Order]) -> None:
    async def close_when_told(frontend: Front) -> None:
        await asyncio.to_thread(next_order)
        await frontend.close_ports()
        report(Report(drained=True))

    async def serve() -> None:
        async with connect(launch, launch.frontend.index) as core, asyncio.TaskGroup() as tasks:
            frontend = _frontend(core, launch, report)
            gc.freeze()
            await frontend.start(tasks)
            tasks.create_task(_beat(core, report))
            tasks.create_task(close_when_told(frontend))
            raise WireError(await core.lost())

    _run(serve())


def _frontend(core: CoreClient, launch: Launch, report: Reporter) -> Front:
    from paceline.router.frontend.engine import Engine
    from paceline.router.frontend.server import Frontend, open_ports

    # A helper thread that renders a long chat must hand the interpreter back to the loop often.
    sys.setswitchinterval(0.0002)
    engine = Engine(core, launch)
    return Frontend(engine, open_ports(engine, launch), report)


async def _beat(core: CoreClient, report: Reporter) -> NoReturn:
    """These heartbeats come from the loop, so they stop if only the loop is stuck."""
    while True:
        report(Report(warm=True) if core.ranks else Report())
        await asyncio.sleep(HEARTBEAT_SECONDS)


def _run(main: Coroutine[None, None, None]) -> None:
    # After an error, uvloop.run would wait for the thread that waits for orders.
    uvloop.new_event_loop().run_until_complete(main)
