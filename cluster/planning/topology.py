"""Finds where the nodes are, and derives the key that they share."""

import hashlib
import re
import socket
from functools import cache
from typing import NamedTuple

from zmq.utils import z85

from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from paceline.common.network import first_address
from paceline.proto.control_pb2 import Limits, Network

_DEFAULT_PORT = 29400
_SHORTEST_SECRET = 16
_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII
)


class LeaderAddress(NamedTuple):
    host: str
    port: int


def check_topology(settings: Settings) -> None:
    if settings.node_index >= settings.nodes:
        raise StartupError(
            f"--node-index {settings.node_index} is not below --nodes {settings.nodes}"
        )
    if settings.nodes > 1:
        leader_address(settings)
        if len(settings.cluster_secret or "") < _SHORTEST_SECRET:
            raise StartupError(
                f"several nodes need one --cluster-secret of at least {_SHORTEST_SECRET} characters"
            )


def leader_address(settings: Settings) -> LeaderAddress:
    found = _ADDRESS.fullmatch(settings.leader or "")
    port = int(found["port"] or _DEFAULT_PORT) if found else 0
    if not found or not 0 < port < 2**16 or found.group().startswith(("0.0.0.0", "[::]")):
        raise StartupError("several nodes need --leader HOST[:PORT], where they all reach node 0")
    return LeaderAddress(found["ipv6"] or found["name"], port)


def find_leader(settings: Settings, limits: Limits) -> Network | None:
    """Returns None while the leader's name does not resolve, as happens until its pod exists."""
    try:
        _, host = first_address(leader_address(settings).host)
    except (socket.gaierror, UnicodeError):
        return None
    key, ranks = _derive_key(settings.cluster_secret or ""), limits.ranks // settings.nodes
    return Network(leader_host=host, ranks_per_node=ranks, key=key)


def address_towards(host: str) -> str:
    """Returns this machine's own address on the way to `host`."""
    with socket.socket(first_address(host).family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, _DEFAULT_PORT))  # sends nothing, and only picks a route
        return str(probe.getsockname()[0])


@cache
def _derive_key(secret: str) -> bytes:
    """The derivation is slow on purpose, as a recorded handshake lets guesses be tried offline."""
    data = secret.encode(errors="surrogateescape")
    return bytes(z85.encode(hashlib.scrypt(data, salt=b"paceline", n=1 << 14, r=8, p=1, dklen=32)))
