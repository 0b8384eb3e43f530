"""Reads requests' bodies, within limits on each one and on all that are held at once."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.types import Receive

from paceline.router.api.access import BODY_SECONDS, MAX_REQUEST_BYTES
from paceline.router.core.errors import Overloaded, TooLarge, TooSlow
from paceline.router.core.off_loop import SMALL_BYTES

MAX_HELD_BYTES = 512 << 20


class Bodies:
    """Invariant: a small body is never refused for the large ones.

    A body counts until its reply ends, as what was parsed from it lives that long.
    """

    def __init__(self, released: Callable[[int], None] = lambda size: None) -> None:
        self._released, self._held = released, 0

    @asynccontextmanager
    async def read(self, headers: Headers, receive: Receive) -> AsyncIterator[bytes | None]:
        """Yields None if the client left meanwhile."""
        _check_size(int(headers.get("content-length", 0)))
        pieces, size, message = list[bytes](), 0, None
        try:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    while message is None or message.get("more_body"):
                        message = await receive()
                        pieces.append(piece := message.get("body", b""))
                        size += len(piece)
                        self._held += len(piece)
                        self._check_room(size)
            except TimeoutError:
                raise TooSlow(f"the body took over {BODY_SECONDS} seconds") from None
            pieces = [b"".join(pieces)]
            yield pieces[0] if message["type"] == "http.request" else None
        finally:
            self._held -= size
            self._released(size)

    def _check_room(self, size: int) -> None:
        _check_size(size)
        if size > SMALL_BYTES and self._held > MAX_HELD_BYTES:
            raise Overloaded(f"open requests' bodies fill {MAX_HELD_BYTES} bytes; retry later")


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLarge(f"the body is over {MAX_REQUEST_BYTES} bytes")
