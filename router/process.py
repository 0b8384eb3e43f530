"""Wires up the router: one event loop for the APIs, the lane and the supervisor's orders."""

import asyncio
import gc
import sys
from collections.abc import Callable

import uvloop

from paceline.proto.control_pb2 import Launch, Order, Report
from paceline.router.client import CoreClient
from paceline.router.core.engine_core import EngineCore
from paceline.router.frontend.apis.anthropic.routes import AnthropicApi
from paceline.router.frontend.apis.openai.routes import OpenAiApi
from paceline.router.frontend.apis.responses.routes import ResponsesApi
from paceline.router.frontend.apis.training import TrainingApi
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.grpc.server import GrpcServer
from paceline.router.frontend.http.server import HttpApi, HttpServer
from paceline.router.service import Port, Service


def run_router(
    launch: Launch, report: Callable[[Report], None], next_order: Callable[[], Order]
) -> None:
    # A helper thread that renders a long chat must hand the interpreter back to the loop often.
    sys.setswitchinterval(0.0002)

    async def serve() -> None:
        core = EngineCore(launch, report)
        engine = Engine(CoreClient(launch, core.frontends.connect), launch)
        apis: list[HttpApi] = [OpenAiApi(engine), ResponsesApi(engine), AnthropicApi(engine)]
        admin_apis = [TrainingApi(engine)] if launch.router.training_routes else []
        ports: list[Port] = [
            HttpServer(engine, launch.router, apis, admin_apis),
            GrpcServer(engine, launch.router),
        ]
        gc.freeze()  # Full collections would otherwise walk every imported object in mid-stream
        service = Service(core, engine, launch, report, ports)
        await service.run(lambda: asyncio.to_thread(next_order))

    # After an error, uvloop.run would wait for the thread that waits for orders.
    uvloop.new_event_loop().run_until_complete(serve())
