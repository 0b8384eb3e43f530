"""Wires up the router: one event loop for the APIs, the lane and the supervisor's orders."""

import asyncio
import gc
import sys
from collections.abc import Callable

import uvloop

from paceline.proto.control_pb2 import Launch, Order, Report
from paceline.router.core.scheduling.policy import POLICIES
from paceline.router.core.scheduling.scheduler import Scheduler
from paceline.router.core.training import Pauser, Reloads
from paceline.router.frontend.apis.anthropic.routes import AnthropicApi
from paceline.router.frontend.apis.openai.routes import OpenAiApi
from paceline.router.frontend.apis.responses.routes import ResponsesApi
from paceline.router.frontend.apis.training import TrainingApi
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.grpc.server import GrpcServer
from paceline.router.frontend.http.server import HttpApi, HttpServer
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.speech.speaker import Speaker
from paceline.router.service import Port, Service


def make_engine(launch: Launch) -> Engine:
    """Its parts share `launch.limits`, whose `kv_blocks` the ranks may have yet to decide."""
    role, validator = launch.router, Validator(launch.model, launch.limits)
    scheduler = Scheduler(
        launch.limits,
        POLICIES[role.scheduling_policy],
        prefix_cache=role.prefix_cache,
        run_ahead=role.run_ahead,
        pace_prefill=role.pace_prefill,
    )
    speaker = Speaker(launch, validator) if launch.model.HasField("speech") else None
    return Engine(launch.model, launch.limits, validator, scheduler, speaker, offline=role.private)


def run_router(
    launch: Launch, report: Callable[[Report], None], next_order: Callable[[], Order]
) -> None:
    # A helper thread that renders a long chat must hand the interpreter back to the loop often.
    sys.setswitchinterval(0.0002)

    async def serve() -> None:
        engine = make_engine(launch)
        pauser, reloads = Pauser(engine), Reloads(engine, report)
        apis: list[HttpApi] = [OpenAiApi(engine), ResponsesApi(engine), AnthropicApi(engine)]
        admin_apis = [TrainingApi(engine, pauser, reloads)] if launch.router.training_routes else []
        ports: list[Port] = [
            HttpServer(engine, launch.router, apis, admin_apis),
            GrpcServer(engine, launch.router),
        ]
        gc.freeze()  # or full collections would walk every imported object in mid-stream
        service = Service(engine, launch, report, ports, pauser, reloads)
        await service.run(lambda: asyncio.to_thread(next_order))

    # Not uvloop.run, which after an error would wait for the thread that waits for orders.
    uvloop.new_event_loop().run_until_complete(serve())
