import os
import socket

from paceline.proto.system.errors import StartupError
from paceline.proto.system.network import first_address, join_address


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        return first_address(host)
    except (socket.gaierror, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host!r} (--host): {error}") from None


def listen(host: str, port: int, flag: str) -> socket.socket:
    family, address = resolve(host)
    try:
        return socket.create_server((address, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise StartupError(
            f"cannot listen on {join_address(host, port)} ({flag}): {cause}"
        ) from None
