"""What the HTTP and gRPC ports share: their limits, keys, TLS files and sockets."""

import codecs
import hmac
import mmap
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from paceline.common.errors import StartupError
from paceline.common.network import Address, first_address, join_address
from paceline.proto.control_pb2 import Launch, RouterRole
from paceline.router.errors import Overloaded
from paceline.router.frontend.off_loop import LARGE_BYTES, SMALL_BYTES

MAX_REQUEST_BYTES = 8 << 20  # as a gRPC message
# Agents send every screenshot of a history again with each turn, though the model sees none.
MAX_BODY_BYTES = 64 << 20
MAX_HEAD_BYTES = 64 << 10
MAX_HELD_BYTES = 512 << 20
MAX_HELD_WITH_HUGE = 448 << 20
HEAD_SECONDS = 20
BODY_SECONDS = 60
BODY_BYTES_PER_SECOND = 256 << 10  # each so many that arrive over HTTP earn one more second
KEEP_ALIVE_SECONDS = 10  # proxies commonly hang up after 30 or 60 silent ones
DEAF_SECONDS = 300  # a peer that takes nothing for so long is gone
FLUSH_SECONDS = 5  # clients have so long to read the last bytes after a drain
RETRY_AFTER_SECONDS = 1
WRONG_BEARER_KEY = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
WRONG_ADMIN_KEY = "this route takes only the --admin-key; send it as 'Authorization: Bearer KEY'"
_BACKLOG = 2048
_CELL_BYTES = 8
_EVERY_ADDRESS = "::"  # of both IPv6 and IPv4


def bearer_key(authorization: str) -> str:
    """Returns the header's key, or an empty string if it holds none."""
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def tenant_of(role: RouterRole, key: str) -> int | None:
    """Returns the key's number, by which caches are kept apart, or None if the key is wrong."""
    if not role.api_keys:
        return 0
    keys = enumerate([*role.api_keys, role.admin_key])
    return next((number for number, right in keys if _matches(key, right)), None)


def is_admin(role: RouterRole, key: str) -> bool:
    return _matches(key, role.admin_key)


def _matches(given: str, right: str) -> bool:
    return bool(right) and hmac.compare_digest(given.encode(errors="replace"), right.encode())


def read_tls_files(role: RouterRole) -> tuple[bytes, bytes]:
    """Returns the private key and the certificate chain, once they are known to belong together."""
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(role.tls_cert, role.tls_key, password="")
        return _read_pem(role.tls_key), _read_pem(role.tls_cert)
    except OSError as error:
        raise StartupError(
            f"--tls-cert {role.tls_cert} and --tls-key {role.tls_key} must be a PEM certificate "
            f"and its unencrypted key: {error.strerror}"
        ) from None


def _read_pem(path: str) -> bytes:
    """OpenSSL skips a byte-order mark, and gRPC does not."""
    return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)


def resolve(host: str) -> Address:
    if host == _EVERY_ADDRESS and not socket.has_dualstack_ipv6():
        return Address(socket.AF_INET, "0.0.0.0")  # which are all that such a machine has
    try:
        return first_address(host)
    except (socket.gaierror, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host!r} (--host): {error}") from None


def listen(host: str, port: int, flag: str) -> socket.socket:
    family, address = resolve(host)
    both = address == _EVERY_ADDRESS
    try:
        return socket.create_server(
            (address, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise StartupError(
            f"cannot listen on {join_address(host, port)} ({flag}): {cause}"
        ) from None


def reserve(host: str, port: int, flag: str) -> socket.socket:
    """Holds a port on which each frontend will listen with SO_REUSEPORT. It takes no connection.

    gRPC cannot be handed a socket, and that option alone would let a second server join in
    silence. Every server first listens without it, which fails for as long as this socket is open.
    """
    with listen(host, port, flag) as alone:
        family, address = alone.family, alone.getsockname()
    held = socket.socket(family)
    if family == socket.AF_INET6:
        held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, address[0] != _EVERY_ADDRESS)
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    # An earlier server's closed connections must not be in the way, but later servers must be.
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    held.bind(address)
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
    return held


def http_listener(role: RouterRole) -> socket.socket:
    """Opens the HTTP socket, or takes over the supervisor's if that has been answering there."""
    if role.HasField("http_socket"):
        return socket.socket(fileno=role.http_socket)
    return listen(role.host, role.http_port, "--http-port")


class Tally:
    """A total over the frontends. Each writes only its own cell, so a frozen one blocks nobody."""

    def __init__(self, cells: mmap.mmap | None = None, own: int = 0) -> None:
        self._cells, self._own = memoryview(cells or bytearray(_CELL_BYTES)).cast("q"), own
        self._cells[own] = 0  # A lost frontend may have left its share.

    @classmethod
    def of(cls, launch: Launch, name: str) -> Self:
        """Returns the tally that all of a server's frontends know by this name."""
        if not launch.HasField("frontend"):
            return cls()
        with Path(launch.runtime_folder, f"{name}.tally").open("a+b") as file:
            file.truncate(_CELL_BYTES * launch.router.frontend_processes)
            return cls(mmap.mmap(file.fileno(), 0), launch.frontend.index)

    def add(self, count: int) -> None:
        self._cells[self._own] += count

    @property
    def total(self) -> int:
        return sum(self._cells)


class HeldBytes:
    """Limits the bytes of all the requests that one port has open, in all the frontends.

    A request counts until its reply ends, as what was parsed from it lives that long.

    Invariant: a small request is never refused for the large ones, and huge ones leave those room.
    """

    def __init__(
        self, released: Callable[[int], None] = lambda size: None, tally: Tally | None = None
    ) -> None:
        self._released, self._tally = released, tally or Tally()

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds to one request's bytes, and refuses an excess."""
        size = 0

        def add(count: int) -> None:
            nonlocal size
            size += count
            self._tally.add(count)
            most = MAX_HELD_WITH_HUGE if size > LARGE_BYTES else MAX_HELD_BYTES
            if size > SMALL_BYTES and self._tally.total > most:
                raise Overloaded(f"open requests fill {most} bytes; retry later")

        try:
            yield add
        finally:
            self._tally.add(-size)
            self._released(size)
