"""Many HTTP requests at once, each on a connection of its own."""

import asyncio
import resource
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Self

import httpx

from paceline.router.frontend.ports import RETRY_AFTER_SECONDS, UNIX

_CONNECT_SECONDS = 30
_MOST_DESCRIPTORS = 1 << 16
_LONGEST_WAIT_SECONDS = 60


def allow_many_sockets() -> None:
    """Shells often allow 1,024 at first. Children inherit the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    with suppress(ValueError):  # macOS has a lower limit than it states
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


class Connections:
    """One client's pool would do, but httpx searches all of a pool at every request."""

    def __init__(
        self, url: str, headers: Mapping[str, str] | None = None, tls: bytes | bool = False
    ) -> None:
        """`url` may be a private router's address, and `tls` the only certificates to trust."""
        self._socket = url.removeprefix(UNIX) if url.startswith(UNIX) else None
        self.url, self._headers = "http://localhost" if self._socket else url, headers
        self._trust = (
            ssl.create_default_context(cadata=tls.decode())
            if isinstance(tls, bytes)
            else httpx.create_ssl_context()
        )
        self._all: list[httpx.AsyncClient] = []
        self._idle: list[httpx.AsyncClient] = []
        self._answered = asyncio.Condition()

    @contextmanager
    def borrow(self) -> Iterator[httpx.AsyncClient]:
        client = self._idle.pop() if self._idle else self._open()
        try:
            yield client
        finally:
            self._idle.append(client)

    async def post_patiently(
        self, path: str, body: bytes, headers: Mapping[str, str] | None = None
    ) -> httpx.Response:
        """A busy server is asked again when it says, or once an answer here has freed a place."""
        while True:
            with self.borrow() as http:
                reply = await http.post(path, content=body, headers=headers)
            async with self._answered:
                if (seconds := _seconds_to_wait(reply)) is None:
                    self._answered.notify()
                    return reply
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._answered.wait()

    def reserve(self, count: int) -> None:
        """Makes clients before any clock starts."""
        self._idle[:0] = [self._open() for _ in range(count - len(self._all))]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for client in self._all:
            await client.aclose()

    def _open(self) -> httpx.AsyncClient:
        client = httpx.AsyncClient(
            base_url=self.url,
            headers=self._headers,
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            transport=httpx.AsyncHTTPTransport(verify=self._trust, uds=self._socket),
            trust_env=False,
        )
        self._all.append(client)
        return client


def _seconds_to_wait(reply: httpx.Response) -> int | None:
    """None unless the server is busy. A gateway may give a date, or no time at all."""
    asked = reply.headers.get("retry-after", "")
    if not asked and reply.status_code != httpx.codes.TOO_MANY_REQUESTS:
        return None
    return min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else RETRY_AFTER_SECONDS
