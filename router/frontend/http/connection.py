"""Limits a connection until it has made a request, which uvicorn does not."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from paceline.router.errors import HeadersTooLarge, InvalidRequest, RequestError, TooSlow
from paceline.router.frontend.ports import HEAD_SECONDS, MAX_HEAD_BYTES

MAX_PIPELINED = 64
# Closing with input unread would reset the connection, and the client would lose the refusal.
_LINGER_SECONDS = 5

Refuse = Callable[[RequestError, float], tuple[int, bytes]]
"""Records the refusal of what arrived at that time, and gives its status and its JSON."""


class LimitedConnection(HttpToolsProtocol):
    """Adds limits on the size and time of a request's head to uvicorn's protocol.

    Invariant: while no handler has its request, a timer runs that will close the connection.
    """

    def __init__(self, refuse: Refuse, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._refusal, self._refused = refuse, False
        self._head_bytes, self._head_begun = 0, 0.0  # trailers count as a head too
        self._unanswered: list[RequestResponseCycle] = []
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._tell_handlers()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._refused and not self.transport.is_closing():
            if not self._answering:
                self._await_head()
            room = MAX_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes == MAX_HEAD_BYTES:
                self._refuse(HeadersTooLarge(f"the headers are over {MAX_HEAD_BYTES} bytes"))

    def on_message_begin(self) -> None:
        self._head_begun = time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes, self._head_begun = 0, 0.0
        self._stop_timer()
        super().on_headers_complete()
        self._unanswered = [c for c in (*self._unanswered, self.cycle) if not c.response_complete]
        if len(self._unanswered) > MAX_PIPELINED:
            self._refuse(error := InvalidRequest(f"over {MAX_PIPELINED} requests are pipelined"))
            raise error  # which stops the parser

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._head_begun and not self._answering:
            self._await_head()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(InvalidRequest("the request is not valid HTTP/1.1"))

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _tell_handlers(self) -> None:
        """Tells them all that the client has gone. uvicorn tells only the last of a pipeline."""
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()

    def _await_head(self) -> None:
        self._timer = self._timer or self.loop.call_later(HEAD_SECONDS, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _time_out(self) -> None:
        if self._head_begun:
            self._refuse(TooSlow(f"the headers took over {HEAD_SECONDS} seconds"))
        else:
            self.transport.close()

    def _refuse(self, error: RequestError) -> None:
        if self._refused:
            return
        self._refused = True
        self._stop_timer()
        status, body = self._refusal(error, self._head_begun or time.monotonic())
        if self._answering:  # an answer would land in the middle of another
            self._tell_handlers()
            self.transport.abort()
            return
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[status] + head % len(body) + body)
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
