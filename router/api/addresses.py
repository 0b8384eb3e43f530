"""The sockets that the APIs listen on."""

import os
import socket

from paceline.proto.control_pb2 import RouterRole
from paceline.proto.system.errors import StartupError
from paceline.proto.system.network import first_address, join_address

UNIX = "unix:"
_BACKLOG = 2048
_EVERY_ADDRESS = "::"  # of both IPv6 and IPv4


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    if host == _EVERY_ADDRESS and not socket.has_dualstack_ipv6():
        return socket.AF_INET, "0.0.0.0"  # which are all that such a machine has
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
    """The supervisor's, if it has been answering there."""
    if role.private:
        path = private_path(role, "http")
        return socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)
    if role.HasField("http_socket"):
        return socket.socket(fileno=role.http_socket)
    return listen(role.host, role.http_port, "--http-port")
