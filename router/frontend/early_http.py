"""The HTTP port before there is a router: alive and not ready, while the model downloads.

Invariant: the frontends take over the very same socket, so no connection is refused or dropped.
"""

import asyncio
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from paceline.common.network import join_address
from paceline.proto.control_pb2 import RouterRole
from paceline.router.errors import NotReady, RequestError
from paceline.router.frontend.apis.anthropic.routes import MESSAGES_PATH, AnthropicFraming
from paceline.router.frontend.apis.shared.framing import OpenAiFraming
from paceline.router.frontend.http.exchange import HttpError
from paceline.router.frontend.http.server import make_uvicorn
from paceline.router.frontend.http.web_pages import PageGuard
from paceline.router.frontend.ports import BODY_SECONDS, MAX_BODY_BYTES, RETRY_AFTER_SECONDS, listen
from paceline.router.frontend.request_log import log_request, request_id

_LINGER_SECONDS = 30  # for clients that had connected, and not yet asked, when the router took over


def _log(identifier: str, arrived: float, refusal: RequestError) -> None:
    log_request(identifier, arrived, (), refusal)


async def _answer(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["path"] == "/live":
        await _send(PlainTextResponse("ok\n"), scope, receive, send)
    elif scope["path"] == "/health":
        await _send(PlainTextResponse("loading\n", 503), scope, receive, send)
    else:
        await _refuse(NotReady("the model is still loading"), scope, receive, send)


async def _refuse(refusal: RequestError, scope: Scope, receive: Receive, send: Send) -> None:
    loading = isinstance(refusal, NotReady)
    if not (loading and scope["path"] == "/metrics"):
        _log(request_id(Request(scope).headers.get("x-request-id", "")), time.monotonic(), refusal)
    error = HttpError.of(refusal)
    retry = {"retry-after": str(RETRY_AFTER_SECONDS)} if loading else {}
    framing = AnthropicFraming if scope["path"].startswith(MESSAGES_PATH) else OpenAiFraming
    response = JSONResponse(framing().error_body(error), error.status, retry)
    await _send(response, scope, receive, send)


async def _send(response: Response, scope: Scope, receive: Receive, send: Send) -> None:
    response.headers["connection"] = "close"  # or a pooled client would never reach the router
    with suppress(ClientDisconnect, TimeoutError):
        read = 0  # closing on an unread body would reset the connection, and lose the answer
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in Request(scope, receive).stream():
                if (read := read + len(chunk)) > MAX_BODY_BYTES:
                    break
    await response(scope, receive, send)


class EarlyHttp:
    """Answers from a thread of its own, from `with` until `hand_over`."""

    def __init__(self, role: RouterRole) -> None:
        self.socket = listen(role.host, role.http_port, "--http-port")
        app = PageGuard(_answer, role, self.socket, _refuse)
        self._server = make_uvicorn(app, role, OpenAiFraming(), _log)
        self.address = join_address(role.host, self.socket.getsockname()[1])
        self._handed_over: Future[None] = Future()

    def __enter__(self) -> Self:
        threading.Thread(target=uvloop.run, args=(self._serve(),), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.hand_over()

    def hand_over(self) -> None:
        """Leaves new connections to whoever else has the socket."""
        if not self._handed_over.done():
            self._handed_over.set_result(None)

    async def _serve(self) -> None:
        server, config = self._server, self._server.config
        config.load()
        server.lifespan = config.lifespan_class(config)
        await server.startup([self.socket])
        await asyncio.wrap_future(self._handed_over)
        for accepting in server.servers:
            accepting.close()
        self.socket.close()
        await asyncio.sleep(_LINGER_SECONDS)
        await server.shutdown()
