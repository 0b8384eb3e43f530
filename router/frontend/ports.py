"""What the HTTP and gRPC ports share: their limits, keys, TLS files and sockets."""

import codecs
import hmac
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.common.errors import StartupError
from paceline.common.network import Address, first_address, join_address
from paceline.proto.control_pb2 import RouterRole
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
RETRY_AFTER_SECONDS = 1
WRONG_BEARER_KEY = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
WRONG_ADMIN_KEY = "this route takes only the --admin-key; send it as 'Authorization: Bearer KEY'"
UNIX = "unix:"
_BACKLOG = 2048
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


def private_path(role: RouterRole, api: str) -> str:
    """A private router's `host` is a folder that only its user can enter."""
    return os.path.join(role.host, f"{api}.socket")


def http_listener(role: RouterRole) -> socket.socket:
    """Opens the HTTP socket, or takes over the supervisor's if that has been answering there."""
    if role.private:
        path = private_path(role, "http")
        return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)
    if role.HasField("http_socket"):
        return socket.socket(fileno=role.http_socket)
    return listen(role.host, role.http_port, "--http-port")


class HeldBytes:
    """Limits the bytes of all the requests that one port has open.

    A request counts until its reply ends, as what was parsed from it lives that long.

    Invariant: a small request is never refused for the large ones, and huge ones leave those room.
    """

    def __init__(self, released: Callable[[int], None] = lambda size: None) -> None:
        self._released, self._total = released, 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds to one request's bytes, and refuses an excess."""
        size = 0

        def add(count: int) -> None:
            nonlocal size
            size, self._total = size + count, self._total + count
            most = MAX_HELD_WITH_HUGE if size > LARGE_BYTES else MAX_HELD_BYTES
            if size > SMALL_BYTES and self._total > most:
                raise Overloaded(f"open requests fill {most} bytes; retry later")

        try:
            yield add
        finally:
            self._total -= size
            self._released(size)
