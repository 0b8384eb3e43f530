"""Posts to the HTTP APIs' own handlers, with no socket between."""

import asyncio
import logging
from collections.abc import Mapping

import httpx
from starlette.types import ASGIApp, Message

logger = logging.getLogger(__name__)


class Routes:
    """Calls an ASGI application. httpx has a transport for that, which costs more than a reply."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> httpx.Response:
        """`path` must need no escapes."""
        unread: list[Message] = [{"type": "http.request", "body": body}]
        sent: list[Message] = []

        async def receive() -> Message:
            # This client never disconnects. It leaves by being cancelled.
            return unread.pop() if unread else await asyncio.Future[Message]()

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {
            "type": "http",
            "method": "POST",
            "path": path,
            "raw_path": path.encode(),
            "query_string": b"",
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }
        try:
            await self._app(scope, receive, send)
        except Exception:  # As on a server, a handler's bug costs only its own request.
            logger.exception("a handler failed")
            return httpx.Response(httpx.codes.INTERNAL_SERVER_ERROR)
        start, *parts = sent
        content = b"".join(part.get("body", b"") for part in parts)
        return httpx.Response(start["status"], headers=start["headers"], content=content)
