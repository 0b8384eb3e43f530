"""The HTTP port: probes and metrics, which are open and never wait on a step, and OpenAI's API."""

from contextlib import nullcontext

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from paceline.proto.control_pb2 import RouterRole
from paceline.proto.system.network import join_address
from paceline.router.api.access import read_tls_files
from paceline.router.api.addresses import listen
from paceline.router.api.http_exchange import Endpoint, HttpError
from paceline.router.api.openai.routes import OpenAiRoutes
from paceline.router.engine.engine import Engine

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs


def _make_app(engine: Engine, role: RouterRole) -> Starlette:
    async def health(_: Request) -> Response:
        return PlainTextResponse(f"{engine.state.describe()}\n", 200 if engine.ready else 503)

    async def live(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def metrics(_: Request) -> Response:
        return Response(engine.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"{request.method} {request.scope['path']!a:.80}: {error.detail}"
        body = HttpError(error.status_code, "no_such_route", message).body
        return JSONResponse(body, error.status_code, error.headers)

    routes = [Route("/health", health), Route("/live", live), Route("/metrics", metrics)]
    for method, path, handler in OpenAiRoutes(engine).table():
        routes.append(Route(path, Endpoint(role, handler), methods=[method]))
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route})


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> nullcontext[None]:  # type: ignore[override]
        """Signals are the supervisor's business."""
        return nullcontext()


class HttpServer:
    def __init__(self, engine: Engine, role: RouterRole) -> None:
        if role.tls_cert:
            read_tls_files(role)
        self._socket = listen(role.host, role.http_port, "--http-port")
        self.address = join_address(role.host, self._socket.getsockname()[1])
        config = uvicorn.Config(
            _make_app(engine, role),
            log_config=None,
            log_level="error",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=role.tls_cert or None,
            ssl_keyfile=role.tls_key or None,
        )
        self._server = _Uvicorn(config)

    async def serve(self) -> None:
        await self._server.serve([self._socket])

    def stop(self) -> None:
        """`serve` returns once the open responses have been sent."""
        self._server.should_exit = True
