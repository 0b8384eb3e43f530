"""How `bench`, `run-batch` and `verify` post many requests at once."""

import json
import resource
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

import httpx

from paceline.cluster.cli.text_input import BadInput
from paceline.cluster.patience import Patience
from paceline.router.frontend.ports import RETRY_AFTER_SECONDS

DEFAULT_URL = "http://127.0.0.1:8000"
_LONGEST_QUOTE = 300
_CONNECT_SECONDS = 30
_MOST_DESCRIPTORS = 1 << 16
_LONGEST_WAIT_SECONDS = 60

Post = Callable[[str, bytes, Mapping[str, str]], Awaitable[httpx.Response]]
"""It takes a path, a body and headers."""


class ServerError(Exception):
    """A server failed a command. The message is one line, and `status` is HTTP's if it refused."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Connections:
    """Lends each request a connection of its own.

    One httpx client's pool would do, but httpx searches all of a pool at every request.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str] | None = None, tls: bytes | bool = False
    ) -> None:
        """`tls` may hold the certificates to trust."""
        self.url, self._headers = url, headers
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

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> httpx.Response:
        with self.borrow() as http:
            return await http.post(path, content=body, headers=headers)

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
            transport=httpx.AsyncHTTPTransport(verify=self._trust),
            trust_env=False,
        )
        self._all.append(client)
        return client


def patiently(post: Post) -> Post:
    """Returns a function that posts again for as long as the server is busy."""
    patience = Patience()
    return lambda *asked: patience.until_answered(partial(post, *asked), _seconds_to_wait)


def allow_many_sockets() -> None:
    """Raises the limit on open files, for children too, as shells often allow only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    with suppress(ValueError):  # macOS has a lower limit than it states
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def base_url(url: str) -> str:
    """A bare host gets /v1. Any path is taken as OpenAI's SDKs take their base URL."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise BadInput(f"--url {url}: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) >= 2**16:
        raise BadInput(f"--url {url} must look like http://HOST:PORT")
    return str(parsed.copy_with(path=parsed.path.rstrip("/") or "/v1"))


def authorization(api_key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


def cause_of(body: bytes) -> str:
    """Returns the message of an error's body, in one short line."""
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:_LONGEST_QUOTE]


def _seconds_to_wait(reply: httpx.Response) -> int | None:
    """Returns None unless the server is busy. A gateway may give a date, or no time at all."""
    asked = reply.headers.get("retry-after", "")
    if not asked and reply.status_code != httpx.codes.TOO_MANY_REQUESTS:
        return None
    return min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else RETRY_AFTER_SECONDS
