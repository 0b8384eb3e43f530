"""Resolves addresses and secures connections, for the router, the ranks and the supervisors."""

import socket
from typing import NamedTuple

import zmq

_MAX_MESSAGE_BYTES = 1 << 30
# Probes keep a firewall from forgetting an idle connection, and find a lost one in 25 s.
_KEEP_ALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 10,
    zmq.TCP_KEEPALIVE_INTVL: 5,
    zmq.TCP_KEEPALIVE_CNT: 3,
}


class Address(NamedTuple):
    family: socket.AddressFamily
    host: str  # in digits


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def first_address(host: str) -> Address:
    """Resolves a host, to an IPv4 address if it has one."""
    found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    addresses = (Address(family, str(digits)) for family, *_, (digits, *_) in found)
    return min(addresses, key=lambda each: each.family != socket.AF_INET)


def secure(end: zmq.Socket[bytes], key: bytes, *, listens: bool) -> None:
    """Encrypts a socket with the one key pair that both of its ends have.

    A CURVE handshake never sends the listener's public key and fails without it, so each end proves
    that it knows the cluster's secret.
    """
    end.setsockopt(zmq.IPV6, socket.has_dualstack_ipv6())
    end.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
    end.setsockopt(zmq.CURVE_SECRETKEY, key)
    end.setsockopt(zmq.CURVE_PUBLICKEY, zmq.curve_public(key))
    if listens:
        end.setsockopt(zmq.CURVE_SERVER, True)
    else:
        end.setsockopt(zmq.CURVE_SERVERKEY, zmq.curve_public(key))


def secure_and_probe(end: zmq.Socket[bytes], key: bytes, *, listens: bool) -> None:
    """Encrypts a connection between nodes, and keeps it alive while it is idle."""
    secure(end, key, listens=listens)
    for option, value in _KEEP_ALIVE.items():
        end.setsockopt(option, value)
