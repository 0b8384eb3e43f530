"""Many HTTP requests at once, each on a connection of its own."""

import resource
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Self

import httpx

from paceline.router.api.addresses import UNIX

_CONNECT_SECONDS = 30
_MOST_DESCRIPTORS = 1 << 16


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

    @contextmanager
    def borrow(self) -> Iterator[httpx.AsyncClient]:
        client = self._idle.pop() if self._idle else self._open()
        try:
            yield client
        finally:
            self._idle.append(client)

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
