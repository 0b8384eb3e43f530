import zmq

from paceline.proto.control_pb2 import Launch
from paceline.proto.protocol.encoding import M, WireEnd, WireMessage
from paceline.proto.system.network import secure


class Channel:
    """A PAIR socket, which blocks rather than drop a message."""

    def __init__(self, launch: Launch, address: str, *, listens: bool) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        if address.startswith("tcp:"):
            secure(self._socket, launch.network.key, listens=listens)
        (self._socket.bind if listens else self._socket.connect)(address)
        self._wire = WireEnd(launch.incarnation)

    @property
    def port(self) -> int:
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send(self, message: WireMessage) -> None:
        self._socket.send(self._wire.encode(message))

    def receive(self, *kinds: type[M]) -> M:
        return self._wire.decode(self._socket.recv(), *kinds)

    def has_message(self) -> bool:
        return bool(self._socket.poll(0))
