"""Carries one HTTP request of any API, from its key and body to its reply's last byte.

Invariant: a handler runs in one scope that the client's disconnect cancels, streaming or not.
"""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from pydantic_core import to_json
from starlette.datastructures import Headers, QueryParams
from starlette.types import Receive, Scope, Send

from paceline.proto.control_pb2 import RouterRole
from paceline.router import errors
from paceline.router.frontend.ports import (
    BODY_BYTES_PER_SECOND,
    BODY_SECONDS,
    KEEP_ALIVE_SECONDS,
    MAX_BODY_BYTES,
    RETRY_AFTER_SECONDS,
    WRONG_ADMIN_KEY,
    HeldBytes,
    is_admin,
    tenant_of,
)
from paceline.router.frontend.request_log import request_id
from paceline.router.request import Caller

_STATUSES: dict[type, int] = {
    errors.InvalidRequest: 400,
    errors.DeadEnd: 400,
    errors.TooMuchUnread: 400,
    errors.WrongKey: 401,
    errors.ForeignOrigin: 403,
    errors.ForeignHost: 403,
    errors.UnknownModel: 404,
    errors.UnknownRoute: 404,
    errors.TooSlow: 408,
    errors.TooLarge: 413,
    errors.Overloaded: 429,
    errors.HeadersTooLarge: 431,
    errors.GenerationFailed: 500,
    errors.NotReady: 503,
}


def _comment() -> bytes:
    return b": keep-alive\n\n"


@dataclass(frozen=True)
class HttpError:
    """A refusal or failure, before any API has framed it."""

    status: int
    code: str
    message: str
    field: str | None = None
    cause: errors.RequestError | None = None

    @classmethod
    def of(cls, error: errors.RequestError) -> Self:
        return cls(error.look_up(_STATUSES), error.code, str(error), error.field, error)


class Framing(Protocol):
    """Says how an API takes its key and spells its errors."""

    wrong_key: str  # the message, which says where the key belongs

    def key_in(self, headers: Headers) -> str: ...

    def error_body(self, error: HttpError) -> Any:
        """Returns what is sent as JSON for an error."""

    def error_events(self, error: HttpError) -> bytes:
        """Returns the last bytes of a stream of events that fails."""


class Exchange:
    """A handler reads the request here, and calls `answer`, or `stream` and then `end`."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.headers, self.body = Headers(scope=scope), b""
        self.path: dict[str, str] = scope.get("path_params", {})
        self._query_string: bytes = scope.get("query_string", b"")
        self.id = request_id(self.headers.get("x-request-id", ""))
        self.reply_headers: dict[str, str] = {}  # they override the usual ones, but for an error
        self.arrived = self._last_sent = time.monotonic()
        self._tenant = 0
        self._send, self._streaming, self._ended = send, False, False
        self._of_events = asyncio.Event()
        self._filler: Callable[[], bytes] = _comment

    @property
    def query(self) -> QueryParams:
        return QueryParams(self._query_string)

    @property
    def caller(self) -> Caller:
        return Caller(self.id, self.arrived, self._tenant)

    async def accept(self, tenant: int, receive: Receive, hold: Callable[[int], None]) -> bool:
        """Reads the body, once the key has shown its tenant. Returns False if the client left."""
        self._tenant = tenant
        _check_size(int(self.headers.get("content-length", 0)))
        body = io.BytesIO()  # which gives up its bytes without a copy
        due = asyncio.get_running_loop().time() + BODY_SECONDS
        try:
            async with asyncio.timeout_at(due) as timeout:
                while (message := await receive())["type"] == "http.request":
                    hold(body.write(message.get("body", b"")))
                    _check_size(body.tell())
                    if not message.get("more_body"):
                        self.body = body.getvalue()
                        return True
                    timeout.reschedule(due + body.tell() // BODY_BYTES_PER_SECOND)
        except TimeoutError:
            seconds = BODY_SECONDS + body.tell() // BODY_BYTES_PER_SECOND
            raise errors.TooSlow(f"the body took over {seconds} seconds") from None
        return False

    async def answer(self, body: Any, status: int = 200) -> None:
        data = body if isinstance(body, bytes) else to_json(body)
        headers = {"content-type": "application/json", "content-length": str(len(data))}
        if status in (429, 503):
            headers["retry-after"] = str(RETRY_AFTER_SECONDS)
        await self._start(status, headers)
        await self._send({"type": "http.response.body", "body": data})

    async def stream(self, data: bytes) -> None:
        """Waits while the client does not read."""
        self._last_sent = time.monotonic()
        if not self._streaming:
            self._streaming = True
            kind = {"content-type": "text/event-stream; charset=utf-8"}
            await self._start(200, {**kind, "cache-control": "no-cache", "x-accel-buffering": "no"})
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    def expect_events(self, filler: Callable[[], bytes] = _comment) -> None:
        """From now on `filler` breaks each silence, and may thereby start the stream."""
        self._last_sent, self._filler = time.monotonic(), filler
        self._of_events.set()

    async def keep_alive(self) -> None:
        await self._of_events.wait()
        while not self._ended:
            if (wait := self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self.stream(self._filler())

    async def end(self, data: bytes = b"") -> None:
        self._ended = True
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
Refused = Callable[[str, float, errors.RequestError], None]
"""It is told a refused request's id, the time of its arrival, and its error."""


class Endpoint:
    """An ASGI application around one handler. `refused` hears of each of its errors."""

    def __init__(
        self,
        role: RouterRole,
        framing: Framing,
        handler: Handler,
        held: HeldBytes | None = None,
        refused: Refused = lambda *_: None,
    ) -> None:
        self._role, self._framing, self._handler = role, framing, handler
        self._held, self._refused = held or HeldBytes(), refused

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, framing = Exchange(scope, send), self._framing
        try:
            tenant = self._admit(framing.key_in(exchange.headers))
            with self._held.share() as hold:
                if await exchange.accept(tenant, receive, hold):
                    await self._until_disconnect(exchange, receive)
        except errors.RequestError as error:
            self._refused(exchange.id, exchange.arrived, error)
            await exchange.fail(HttpError.of(error), framing)

    def _admit(self, key: str) -> int:
        """Returns the key's tenant, or refuses the key."""
        if (tenant := tenant_of(self._role, key)) is None:
            raise errors.WrongKey(self._framing.wrong_key)
        return tenant

    async def _until_disconnect(self, exchange: Exchange, receive: Receive) -> None:
        handling = asyncio.ensure_future(self._handler(exchange))
        leaving = asyncio.ensure_future(receive())
        filling = asyncio.ensure_future(exchange.keep_alive())
        try:
            await asyncio.wait([handling, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (handling, leaving, filling):
                task.cancel()
        if handling.done():
            handling.result()


class AdminEndpoint(Endpoint):
    """This endpoint takes the admin key alone, even where the other routes ask for none."""

    def _admit(self, key: str) -> int:
        if not is_admin(self._role, key):
            raise errors.WrongKey(WRONG_ADMIN_KEY)
        return super()._admit(key)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise errors.TooLarge(f"the body is over {MAX_BODY_BYTES} bytes")
