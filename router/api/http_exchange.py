"""One HTTP request, from its key and body to its last byte, for any API.

Invariant: a handler runs in one scope that the client's disconnect cancels, streaming or not.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from paceline.proto.control_pb2 import RouterRole
from paceline.router.api.access import MAX_REQUEST_BYTES, RETRY_AFTER_SECONDS, accepts_key
from paceline.router.core import errors
from paceline.router.engine.request_log import request_id

_BODY_SECONDS = 60
_STATUSES = {
    errors.InvalidRequest: (400, "invalid_request"),
    errors.DeadEnd: (400, "dead_end"),
    errors.TooMuchUnread: (400, "too_much_unread"),
    errors.Overloaded: (429, "overloaded"),
    errors.NotReady: (503, "not_ready"),
    errors.GenerationFailed: (500, "generation_failed"),
}


@dataclass(eq=False)
class HttpError(Exception):
    """A refusal or failure, before any API has framed it."""

    status: int
    code: str
    message: str
    field: str | None = None


class Framing(Protocol):
    """What HTTP APIs disagree on, apart from their bodies."""

    wrong_key: str  # the message, which says where the key belongs

    def key_in(self, headers: Headers) -> str: ...

    def error_body(self, error: HttpError) -> Any:
        """To be sent as JSON."""

    def error_events(self, error: HttpError) -> bytes:
        """The last bytes of a stream of events that fails."""


class Exchange:
    """A handler reads the request here, and calls `answer`, or `stream` and then `end`."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.headers, self.body = Headers(scope=scope), b""
        self.path: dict[str, str] = scope.get("path_params", {})
        self.id = request_id(self.headers.get("x-request-id", ""))
        self.reply_headers: dict[str, str] = {}  # they override the usual ones, but for an error
        self._send, self._streaming = send, False

    async def answer(self, body: Any, status: int = 200) -> None:
        data = body if isinstance(body, bytes) else to_json(body)
        headers = {"content-type": "application/json", "content-length": str(len(data))}
        if status in (429, 503):
            headers["retry-after"] = str(RETRY_AFTER_SECONDS)
        await self._start(status, headers)
        await self._send({"type": "http.response.body", "body": data})

    async def stream(self, data: bytes) -> None:
        """Waits while the client does not read."""
        if not self._streaming:
            self._streaming = True
            kind = {"content-type": "text/event-stream; charset=utf-8"}
            await self._start(200, {**kind, "cache-control": "no-cache", "x-accel-buffering": "no"})
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": data})

    async def fail(self, error: HttpError, framing: Framing) -> None:
        """A stream that is not of events is left unfinished, which breaks its connection."""
        if not self._streaming:
            self.reply_headers.clear()
            await self.answer(framing.error_body(error), error.status)
        elif "content-type" not in self.reply_headers:
            await self.end(framing.error_events(error))

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        headers = {**headers, **self.reply_headers, "x-request-id": self.id}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})


Handler = Callable[[Exchange], Awaitable[None]]


class Endpoint:
    """An ASGI application around one handler."""

    def __init__(self, role: RouterRole, framing: Framing, handler: Handler) -> None:
        self._role, self._framing, self._handler = role, framing, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, framing = Exchange(scope, send), self._framing
        try:
            if not accepts_key(self._role, framing.key_in(exchange.headers)):
                raise HttpError(401, "invalid_api_key", framing.wrong_key)
            if await _read_body(exchange, receive):
                await self._until_disconnect(exchange, receive)
        except errors.RequestError as error:
            await exchange.fail(
                HttpError(*_STATUSES[type(error)], str(error), error.field), framing
            )
        except HttpError as error:
            await exchange.fail(error, framing)

    async def _until_disconnect(self, exchange: Exchange, receive: Receive) -> None:
        handling = asyncio.ensure_future(self._handler(exchange))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handling, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            handling.cancel()
            leaving.cancel()
        if handling.done():
            handling.result()


async def _read_body(exchange: Exchange, receive: Receive) -> bool:
    """False if the client left meanwhile."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > MAX_REQUEST_BYTES:
                    raise HttpError(413, "too_large", f"the body is over {MAX_REQUEST_BYTES} bytes")
                if not message.get("more_body"):
                    exchange.body = bytes(body)
                    return True
    except TimeoutError:
        raise HttpError(408, "timeout", f"the body took over {_BODY_SECONDS} seconds") from None
    return False
