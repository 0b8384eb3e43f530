"""The table in which the ranks of several nodes find each other, and the requests that it takes.

It is behind CURVE, since torch's own TCPStore serves anyone who connects. The leader's supervisor
serves it, so that no rank has to wait for another before it loads.
"""

import threading
from collections import defaultdict
from contextlib import suppress
from enum import Enum

import zmq

from paceline.common.network import join_address, secure_and_probe

MOST_FRAME_BYTES, MOST_TABLE_BYTES = 1 << 20, 64 << 20
MOST_KEYS, MOST_WAITING = 1 << 16, 4096
DONE, _REFUSED = b"done", b"refused"


class Verb(bytes, Enum):
    """A request's frames are its verb, key and values. An answer's are a status and a value."""

    SET, GET, HAS, ADD = b"set", b"get", b"has", b"add"
    COMPARE_SET, DELETE, COUNT = b"compare_set", b"delete", b"count"


def open_socket(
    context: zmq.Context[zmq.Socket[bytes]], kind: int, secret: bytes, *, listens: bool
) -> zmq.Socket[bytes]:
    end: zmq.Socket[bytes] = context.socket(kind)
    secure_and_probe(end, secret, listens=listens)
    end.setsockopt(zmq.MAXMSGSIZE, 2 * MOST_FRAME_BYTES)  # with room for CURVE's own bytes
    end.setsockopt(zmq.LINGER, 0)
    return end


class StoreServer:
    """Serves the table to holders of the cluster's secret, on a thread."""

    def __init__(self, host: str, secret: bytes) -> None:
        self._table: dict[bytes, bytes] = {}
        self._held_bytes = 0
        self._waiting: defaultdict[bytes, list[bytes]] = defaultdict(list)  # peers, by key
        self._context = zmq.Context()
        self._socket = open_socket(self._context, zmq.ROUTER, secret, listens=True)
        self._socket.bind(f"tcp://{join_address(host, '*')}")
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        self._context.term()

    def _serve(self) -> None:
        with self._socket, suppress(zmq.ContextTerminated):
            while True:
                peer, *request = self._socket.recv_multipart()
                try:
                    if (value := self._answer(peer, request)) is not None:
                        self._socket.send_multipart([peer, DONE, value])
                except ValueError as error:
                    self._socket.send_multipart([peer, _REFUSED, str(error).encode()])

    def _answer(self, peer: bytes, request: list[bytes]) -> bytes | None:
        """Returns None if the peer must wait for its key."""
        match request:
            case [Verb.SET, key, value]:
                self._set(key, value)
                return b""
            case [Verb.GET, key]:
                if key not in self._table:
                    self._park(peer, key)
                return self._table.get(key)
            case [Verb.HAS, key]:
                return b"yes" if key in self._table else b""
            case [Verb.ADD, key, amount]:
                self._set(key, b"%d" % (int(self._table.get(key, 0)) + int(amount)))
                return self._table[key]
            case [Verb.COMPARE_SET, key, expected, value]:
                if self._table.get(key, b"") == expected:
                    self._set(key, value)
                return self._table.get(key, expected)
            case [Verb.DELETE, key]:
                self._held_bytes -= self._bytes_of(key)
                return b"" if self._table.pop(key, None) is None else b"yes"
            case [Verb.COUNT]:
                return b"%d" % len(self._table)
        raise ValueError("it knows no such request")

    def _bytes_of(self, key: bytes) -> int:
        return len(key) + len(self._table[key]) if key in self._table else 0

    def _set(self, key: bytes, value: bytes) -> None:
        held = self._held_bytes - self._bytes_of(key) + len(key) + len(value)
        if held > MOST_TABLE_BYTES or (key not in self._table and len(self._table) >= MOST_KEYS):
            raise ValueError(f"it holds at most {MOST_KEYS} keys and {MOST_TABLE_BYTES} bytes")
        self._table[key], self._held_bytes = value, held
        for peer in self._waiting.pop(key, ()):
            self._socket.send_multipart([peer, DONE, value])

    def _park(self, peer: bytes, key: bytes) -> None:
        if sum(map(len, self._waiting.values())) >= MOST_WAITING:
            raise ValueError(f"at most {MOST_WAITING} requests may wait")
        self._waiting[key].append(peer)
