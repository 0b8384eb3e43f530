"""How one incarnation's ranks find each other: through a key-value store that they all reach.

On a lone node the store is a file. Between nodes it is a table in rank 0, behind CURVE, since
torch's own TCPStore serves anyone who connects.

Invariant: on a lone node nothing listens beyond loopback. With several, every listener is bound to
the one address by which its node reaches the leader.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import Enum
from functools import partial
from typing import NoReturn

import psutil
import zmq
from torch.distributed import (  # type: ignore[attr-defined]
    DistStoreError,
    FileStore,
    Store,
)

from paceline.common.errors import StartupError
from paceline.common.network import join_address
from paceline.proto.control_pb2 import CAUSE_CUT_OFF, Fault, Launch, Report
from paceline.proto.encoding import channel_address, private_path
from paceline.worker.parallel.channel import Channel, secure_and_probe
from paceline.worker.parallel.placement import Placement

MOST_FRAME_BYTES, MOST_TABLE_BYTES = 1 << 20, 64 << 20
MOST_KEYS, MOST_WAITING = 1 << 16, 4096
_DONE, _REFUSED = b"done", b"refused"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_INTERFACE_SETTINGS = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_SECONDS_FOR_A_BETTER_CAUSE = 1  # if that rank died, its supervisor is about to say how


class Rendezvous:
    """A rank's store for joining the others, and the channel of its orders."""

    def __init__(self, launch: Launch, report: Callable[[Report], None]) -> None:
        self._launch, rank, host = launch, launch.rank.rank, launch.network.own_host
        self._report = report
        self.store: Store
        if launch.HasField("network"):
            for name in _INTERFACE_SETTINGS:
                os.environ.setdefault(name, _interface_of(host))
            self.store = _open_secure_store(launch, report)
        else:
            os.environ.update(dict.fromkeys(_INTERFACE_SETTINGS, _LOOPBACK))
            self.store = FileStore(str(private_path(launch, "rendezvous")))
        if self._is_remote(rank):
            self.orders = Channel(launch, f"tcp://{join_address(host, '*')}", listens=True)
            self.store.set(f"channel-{rank}", join_address(host, self.orders.port))
        else:
            self.orders = Channel(launch, channel_address(launch, rank), listens=True)

    def connect_to(self, rank: int) -> Channel:
        if not self._is_remote(rank):
            return Channel(self._launch, channel_address(self._launch, rank), listens=False)
        # Only this end watches: at the listener, a stranger's hanging up would look the same.
        address = f"tcp://{self.store.get(f'channel-{rank}').decode()}"
        return Channel(self._launch, address, listens=False, on_loss=partial(self._lose, rank))

    def _lose(self, rank: int) -> None:
        time.sleep(_SECONDS_FOR_A_BETTER_CAUSE)
        fault = Fault(incarnation=self._launch.incarnation, cause=CAUSE_CUT_OFF)
        fault.description = f"rank {self._launch.rank.rank} lost its connection to rank {rank}"
        self._report(Report(fault=fault))

    def _is_remote(self, rank: int) -> bool:
        """Says whether the rank's orders come from another node."""
        place, each = Placement.of(self._launch.limits, rank), self._launch.network.ranks_per_node
        superior = place.members.start if place.member else 0
        return each > 0 and rank // each != superior // each


def _open_secure_store(launch: Launch, report: Callable[[Report], None]) -> Store:
    host, port, key = launch.network.leader_host, launch.network.store_port, launch.network.key
    if launch.rank.rank == 0:
        port = StoreServer(host, key).port
        report(Report(store_port=port))
    return SecureStore(host, port, key)


def _interface_of(host: str) -> str:
    if host.startswith("127."):
        return _LOOPBACK
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            return name
    raise StartupError(f"no network interface has this node's address, {host}")


class _Verb(bytes, Enum):
    """A request's frames are its verb, key and values. An answer's are a status and a value."""

    SET, GET, HAS, ADD = b"set", b"get", b"has", b"add"
    COMPARE_SET, DELETE, COUNT = b"compare_set", b"delete", b"count"


def _open_socket(kind: int, secret: bytes, *, listens: bool) -> zmq.Socket[bytes]:
    end: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    secure_and_probe(end, secret, listens=listens)
    end.setsockopt(zmq.MAXMSGSIZE, 2 * MOST_FRAME_BYTES)  # with room for CURVE's own bytes
    end.setsockopt(zmq.LINGER, 0)
    return end


class StoreServer:
    """Serves the table to holders of the cluster's secret, on a thread that never ends."""

    def __init__(self, host: str, secret: bytes) -> None:
        self._table: dict[bytes, bytes] = {}
        self._held_bytes = 0
        self._waiting: defaultdict[bytes, list[bytes]] = defaultdict(list)  # peers, by key
        self._socket = _open_socket(zmq.ROUTER, secret, listens=True)
        self._socket.bind(f"tcp://{join_address(host, '*')}")
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> NoReturn:
        while True:
            peer, *request = self._socket.recv_multipart()
            try:
                if (value := self._answer(peer, request)) is not None:
                    self._socket.send_multipart([peer, _DONE, value])
            except ValueError as error:
                self._socket.send_multipart([peer, _REFUSED, str(error).encode()])

    def _answer(self, peer: bytes, request: list[bytes]) -> bytes | None:
        """Returns None if the peer must wait for its key."""
        match request:
            case [_Verb.SET, key, value]:
                self._set(key, value)
                return b""
            case [_Verb.GET, key]:
                if key not in self._table:
                    self._park(peer, key)
                return self._table.get(key)
            case [_Verb.HAS, key]:
                return b"yes" if key in self._table else b""
            case [_Verb.ADD, key, amount]:
                self._set(key, b"%d" % (int(self._table.get(key, 0)) + int(amount)))
                return self._table[key]
            case [_Verb.COMPARE_SET, key, expected, value]:
                if self._table.get(key, b"") == expected:
                    self._set(key, value)
                return self._table.get(key, expected)
            case [_Verb.DELETE, key]:
                self._held_bytes -= self._bytes_of(key)
                return b"" if self._table.pop(key, None) is None else b"yes"
            case [_Verb.COUNT]:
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
            self._socket.send_multipart([peer, _DONE, value])

    def _park(self, peer: bytes, key: bytes) -> None:
        if sum(map(len, self._waiting.values())) >= MOST_WAITING:
            raise ValueError(f"at most {MOST_WAITING} requests may wait")
        self._waiting[key].append(peer)


class SecureStore(Store):
    """A client of StoreServer. Each thread has its own connection, as NCCL calls from several.

    Torch keeps no reference to the Python object, so its maker must.
    """

    timeout: timedelta  # torch's, which its stubs leave out

    def __init__(self, host: str, port: int, secret: bytes) -> None:
        super().__init__()
        self._address, self._secret = join_address(host, port), secret
        self._of_thread = threading.local()

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(_Verb.SET, key, value)

    def get(self, key: str) -> bytes:
        return self._ask(_Verb.GET, key)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._ask(_Verb.GET, key, timeout=timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._ask(_Verb.HAS, key) for key in keys)

    def add(self, key: str, value: int) -> int:
        return int(self._ask(_Verb.ADD, key, str(value)))

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        return self._ask(_Verb.COMPARE_SET, key, expected_value, desired_value)

    def delete_key(self, key: str) -> bool:
        return bool(self._ask(_Verb.DELETE, key))

    def num_keys(self) -> int:
        return int(self._ask(_Verb.COUNT))

    deleteKey, getNumKeys = delete_key, num_keys

    def clone(self) -> Store:
        return self

    def _ask(self, verb: _Verb, *words: str | bytes, timeout: timedelta | None = None) -> bytes:
        frames = [each.encode() if isinstance(each, str) else each for each in words]
        if any(len(each) > MOST_FRAME_BYTES for each in frames):
            raise DistStoreError(f"a key or value may have at most {MOST_FRAME_BYTES} bytes")
        end, seconds = self._connection(), (timeout or self.timeout).total_seconds()
        end.send_multipart([verb.value, *frames])
        if not end.poll(round(1000 * seconds)):
            end.close()  # or a late answer would pass for the next one
            raise DistStoreError(f"the store at {self._address} was silent for {seconds:g} s")
        status, value = end.recv_multipart()
        if status != _DONE:
            raise DistStoreError(f"the store refused a request: {value.decode()}")
        return value

    def _connection(self) -> zmq.Socket[bytes]:
        end: zmq.Socket[bytes] | None = getattr(self._of_thread, "end", None)
        if end is None or end.closed:
            end = self._of_thread.end = _open_socket(zmq.DEALER, self._secret, listens=False)
            end.connect(f"tcp://{self._address}")
        return end
