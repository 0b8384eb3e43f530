"""Serves the HTTP port: the APIs, and the probes and metrics, which never wait on a step."""

import asyncio
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol, cast

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.common.network import join_address
from paceline.proto.control_pb2 import RouterRole, Serving
from paceline.router.errors import RequestError, UnknownRoute
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.accepting import accept_in_turn
from paceline.router.frontend.http.connection import LimitedConnection
from paceline.router.frontend.http.exchange import (
    AdminEndpoint,
    Endpoint,
    Exchange,
    Framing,
    Handler,
    HttpError,
    Refused,
)
from paceline.router.frontend.http.web_pages import PageGuard
from paceline.router.frontend.ports import (
    DEAF_SECONDS,
    HeldBytes,
    Tally,
    http_listener,
    read_tls_files,
)
from paceline.router.frontend.request_log import request_id

_IDLE_SECONDS = 75  # longer than clients and load balancers keep theirs


class HttpApi(Protocol):
    """An API is some routes that share one framing. `frontend/server.py` lists the APIs."""

    @property
    def framing(self) -> Framing: ...

    def routes(self) -> list[tuple[str, str, Handler]]:
        """Lists each route's method, path and handler."""


class HttpServer:
    """Serves the APIs. The first also answers for paths that are under none of their routes."""

    def __init__(
        self,
        engine: Engine,
        role: RouterRole,
        apis: Sequence[HttpApi],
        admin_apis: Sequence[HttpApi] = (),
        tally: Tally | None = None,
    ) -> None:
        async def refuse(error: RequestError, scope: Scope, _: Receive, send: Send) -> None:
            exchange = Exchange(scope, send)
            engine.record_refusal(exchange.id, exchange.arrived, error)
            await exchange.fail(HttpError.of(error), _framing_at(scope["path"], apis))

        self._socket = http_listener(role)
        routed = route(engine, role, apis, admin_apis, tally)
        app = PageGuard(routed, role, self._socket, refuse)
        self._server = make_uvicorn(app, role, apis[0].framing, engine.record_refusal)
        self._is_shared = bool(role.frontend_processes)
        self._address = join_address(role.host, self._socket.getsockname()[1])
        if sys.platform == "linux":  # accepted connections inherit it
            self._socket.setsockopt(socket.SOL_TCP, socket.TCP_USER_TIMEOUT, 1000 * DEAF_SECONDS)

    def add_address(self, serving: Serving) -> None:
        serving.http_address = self._address

    async def serve(self) -> None:
        if not self._is_shared:
            await self._server.serve([self._socket])
            return
        self._server.config.load()
        accepting = asyncio.create_task(accept_in_turn(self._socket, self._server))
        await self._server.serve([])
        await accepting

    async def stop(self, grace_seconds: float) -> None:
        self._server.should_exit = True

    async def set_ready(self, ready: bool) -> None:
        """/health asks the engine each time."""


def make_uvicorn(
    app: ASGIApp, role: RouterRole, framing: Framing, refused: Refused
) -> uvicorn.Server:
    def refuse(error: RequestError, arrived: float) -> tuple[int, bytes]:
        refused(request_id(""), arrived, error)
        answer = HttpError.of(error)
        return answer.status, to_json(framing.error_body(answer))

    if role.tls_cert:
        read_tls_files(role)
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(LimitedConnection, refuse)),
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        timeout_keep_alive=_IDLE_SECONDS,
        ssl_certfile=role.tls_cert or None,
        ssl_keyfile=role.tls_key or None,
    )
    return _Uvicorn(config)


def _framing_at(path: str, apis: Sequence[HttpApi]) -> Framing:
    owners = (api for api in apis for _, above, _ in api.routes() if path.startswith(above))
    return next(owners, apis[0]).framing


def route(
    engine: Engine,
    role: RouterRole,
    apis: Sequence[HttpApi],
    admin_apis: Sequence[HttpApi],
    tally: Tally | None = None,
) -> Starlette:
    """Makes the application that leads each request to its API, or to a probe."""

    # Both probes ask the core, or a frontend would go on passing them for a frozen router.
    async def health(_: Request) -> Response:
        await engine.core.refresh()
        return PlainTextResponse(f"{engine.core.health}\n", 200 if engine.core.ready else 503)

    async def live(_: Request) -> Response:
        await engine.core.refresh()
        return PlainTextResponse("ok\n")

    async def metrics(_: Request) -> Response:
        return Response(await engine.core.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        path = request.scope["raw_path"].decode("ascii")
        refusal = UnknownRoute(f"{request.method} {path:.80} is not a route: {error.detail}")
        name = request_id(request.headers.get("x-request-id", ""))
        engine.record_refusal(name, time.monotonic(), refusal)
        body = _framing_at(path, apis).error_body(HttpError.of(refusal))
        return JSONResponse(body, error.status_code, error.headers)

    routes = [Route("/health", health), Route("/live", live), Route("/metrics", metrics)]
    held = HeldBytes(engine.off_loop.tidy_after, tally)
    for api in (*apis, *admin_apis):
        kind = AdminEndpoint if api in admin_apis else Endpoint
        for method, path, handler in api.routes():
            endpoint = kind(role, api.framing, handler, held, engine.record_refusal)
            routes.append(Route(path, endpoint, methods=[method]))
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route})


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> nullcontext[None]:  # type: ignore[override]
        """Signals are the supervisor's business."""
        return nullcontext()
