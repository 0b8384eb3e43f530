"""How one incarnation's ranks find each other.

Invariant: on a lone node nothing listens beyond loopback. With several, every listener is bound to
the one address by which its node reaches the leader.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial

import psutil
from torch.distributed import FileStore, Store  # type: ignore[attr-defined]

from paceline.proto.control_pb2 import CAUSE_CUT_OFF, Fault, Launch, Report
from paceline.proto.protocol.encoding import channel_address, private_path
from paceline.proto.system.errors import StartupError
from paceline.proto.system.network import join_address
from paceline.worker.parallel.channel import Channel
from paceline.worker.parallel.store import SecureStore, StoreServer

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
        fault.description = f"rank 0 lost its connection to rank {rank}"
        self._report(Report(fault=fault))

    def _is_remote(self, rank: int) -> bool:
        return 0 < self._launch.network.ranks_per_node <= rank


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
