"""Carries a step's messages between a rank and the one that gives it orders."""

import threading
from collections.abc import Callable, Sequence

import zmq

from paceline.common.network import secure_and_probe
from paceline.proto.control_pb2 import Launch
from paceline.proto.encoding import M, WireEnd, WireMessage


class Channel:
    """A PAIR socket, which blocks rather than drop a message."""

    def __init__(
        self,
        launch: Launch,
        address: str,
        *,
        listens: bool,
        on_loss: Callable[[], None] | None = None,
    ) -> None:
        """`on_loss` is called from another thread, if the connection ends."""
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        if address.startswith("tcp:"):
            secure_and_probe(self._socket, launch.network.key, listens=listens)
        if on_loss:
            events: zmq.Socket[bytes] = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            threading.Thread(target=_watch, args=(events, on_loss), daemon=True).start()
        (self._socket.bind if listens else self._socket.connect)(address)
        self._wire = WireEnd(launch.incarnation)

    @property
    def port(self) -> int:
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send(self, message: WireMessage) -> None:
        self._socket.send(self._wire.encode(message))

    def send_to_all(self, message: WireMessage, others: Sequence["Channel"]) -> None:
        """Encodes and checks the message only once."""
        data = self._wire.encode(message)
        for channel in self, *others:
            channel._socket.send(data)

    def receive(self, *kinds: type[M]) -> M:
        return self._wire.decode(self._socket.recv(), *kinds)

    def close(self) -> None:
        """Drops whatever has not been sent."""
        self._socket.close(linger=0)

    def has_message(self) -> bool:
        return bool(self._socket.poll(0))


def _watch(events: zmq.Socket[bytes], on_loss: Callable[[], None]) -> None:
    """ZeroMQ would connect again in silence, without the messages that were on their way."""
    events.recv_multipart()
    events.close()
    on_loss()
