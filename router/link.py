"""Carries messages between the core and a frontend.

Each end holds the other as a `Peer`. In one process that is the other end itself, so a message is
a plain call. Between processes it is a stand-in that writes to a ZeroMQ socket.

Invariants:
- Messages arrive in order, and those of one turn of the loop travel together.
- Nobody waits to send. The core drops a frontend that leaves `MOST_UNREAD_BYTES` unread from one
  probe to the next.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, NoReturn, Protocol, TypeVar

import zmq
import zmq.asyncio

from paceline.proto.frontend_pb2 import Batch, Call, News

logger = logging.getLogger(__name__)

MOST_UNREAD_BYTES = 256 << 20
REPORT_BYTES = 1 << 20  # A frontend says how far it has read at least this often.
PROBE_SECONDS = 0.5
_RECONNECT_MILLISECONDS = 10
_GOODBYE_MILLISECONDS = 200

M_contra = TypeVar("M_contra", Call, News, contravariant=True)
M = TypeVar("M", Call, News)


class Peer(Protocol[M_contra]):
    """The other end of a link. Neither method waits."""

    def take(self, message: M_contra) -> None: ...

    def hang_up(self, cause: str) -> None:
        """Hears that no more will come. The cause is empty if nothing is wrong."""


# This gives the core a frontend with its number, and returns the core's end for it.
Accept = Callable[[Peer[News], int], Peer[Call]]


async def serve_frontends(runtime_folder: str, accept: Accept) -> NoReturn:
    """Connects the frontends of other processes to the core, until it is cancelled."""
    frontends: dict[bytes, _RemoteFrontend] = {}

    async def probe() -> NoReturn:
        while True:  # ZeroMQ tells of a closed connection only when something is sent to it.
            await asyncio.sleep(PROBE_SECONDS)
            for frontend in list(frontends.values()):
                frontend.probe()

    with _open_socket(zmq.ROUTER) as socket:
        socket.setsockopt(zmq.ROUTER_MANDATORY, True)
        socket.bind(_address(runtime_folder))
        probing = asyncio.create_task(probe())
        try:
            while True:
                identity, data = await socket.recv_multipart()
                batch = Batch.FromString(data)
                if batch.HasField("hello"):
                    _RemoteFrontend(socket, identity, frontends, accept, batch.hello)
                if frontend := frontends.get(identity):
                    frontend.receive(batch)
                await asyncio.sleep(0)  # A socket that always has more must not hold up the lane.
        finally:
            probing.cancel()
            for frontend in list(frontends.values()):
                frontend.close("the router has stopped")


@contextmanager
def dial_core(runtime_folder: str, number: int) -> Iterator[Callable[[Peer[News]], Peer[Call]]]:
    """Yields a function that connects a frontend to the core, which need not be listening yet."""
    with _open_socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.RECONNECT_IVL, _RECONNECT_MILLISECONDS)
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            socket.connect(_address(runtime_folder))
            yield lambda frontend: _RemoteCore(socket, monitor, frontend, number)


def _address(runtime_folder: str) -> str:
    return f"ipc://{Path(runtime_folder) / 'core.socket'}"


@contextmanager
def _open_socket(kind: int) -> Iterator[zmq.asyncio.Socket]:
    """ZeroMQ's own limits are lifted, as they count messages and not bytes."""
    context = zmq.asyncio.Context()
    socket = context.socket(kind)
    socket.set_hwm(0)
    try:
        yield socket
    finally:
        context.destroy(linger=_GOODBYE_MILLISECONDS)


class _Remote(ABC, Generic[M]):
    """Stands in for the end in the other process, and gathers a turn's messages to it."""

    def __init__(self) -> None:
        self._is_open, self._messages = True, list[bytes]()

    def take(self, message: M) -> None:
        if self._is_open:
            if not self._messages:
                asyncio.get_running_loop().call_soon(self._flush_messages)
            self._messages.append(message.SerializeToString())

    def hang_up(self, cause: str) -> None:
        if self._is_open:
            self._is_open = False
            self._send(Batch(messages=self._messages, goodbye=cause))
            self._messages = []
            self._forget()

    def flush(self) -> None:
        if self._is_open:
            messages, self._messages = self._messages, []
            self._send(Batch(messages=messages))

    def _flush_messages(self) -> None:
        if self._messages:
            self.flush()

    @abstractmethod
    def _send(self, batch: Batch) -> None: ...

    @abstractmethod
    def _forget(self) -> None:
        """Stops reading from the other end."""


class _RemoteFrontend(_Remote[News]):
    """A frontend as the core holds it. It is among `connected` until either end hangs up."""

    def __init__(
        self,
        socket: zmq.asyncio.Socket,
        identity: bytes,
        connected: dict[bytes, "_RemoteFrontend"],
        accept: Accept,
        number: int,
    ) -> None:
        super().__init__()
        self._socket, self._identity, self._connected = socket, identity, connected
        self._sent_bytes = self._due_bytes = self._read_bytes = 0
        connected[identity] = self
        self._core = accept(self, number)

    def receive(self, batch: Batch) -> None:
        self._read_bytes = batch.read_bytes
        try:
            for message in batch.messages:
                self._core.take(Call.FromString(message))
        except Exception as error:  # One frontend's fault must not end the others' requests.
            logger.exception("a frontend's call failed")
            self.close(f"its call failed: {error!r:.200}")
        if batch.HasField("goodbye"):
            self.close(batch.goodbye)

    def probe(self) -> None:
        """Only what was sent before the last probe is due, as one step's news may be huge."""
        if self._due_bytes - self._read_bytes > MOST_UNREAD_BYTES:
            self._messages = []
            self.close(f"it left over {MOST_UNREAD_BYTES} bytes unread")
        self._due_bytes = self._sent_bytes
        self.flush()

    def close(self, cause: str) -> None:
        """Tells both ends."""
        self.hang_up(cause)
        self._core.hang_up(cause)

    def _send(self, batch: Batch) -> None:
        data = batch.SerializeToString()
        self._sent_bytes += len(data)
        sent = self._socket.send_multipart([self._identity, data], zmq.DONTWAIT)
        if asyncio.ensure_future(sent).exception() and self._is_open:
            self.close("its connection closed")

    def _forget(self) -> None:
        del self._connected[self._identity]


class _RemoteCore(_Remote[Call]):
    """The core as a frontend holds it."""

    def __init__(
        self,
        socket: zmq.asyncio.Socket,
        monitor: zmq.asyncio.Socket,
        frontend: Peer[News],
        number: int,
    ) -> None:
        super().__init__()
        self._socket, self._frontend = socket, frontend
        self._read_bytes = self._reported_bytes = 0
        self._send(Batch(hello=number))
        self._tasks = [asyncio.create_task(each) for each in (self._read(), self._watch(monitor))]

    async def _read(self) -> None:
        try:
            while self._is_open:
                self._receive(await self._socket.recv())
                await asyncio.sleep(0)  # Readers get a turn, however much more has come.
        except Exception as error:
            logger.exception("the core's news could not be read")
            self._close(f"the core's news could not be read: {error!r:.200}")

    async def _watch(self, monitor: zmq.asyncio.Socket) -> None:
        await monitor.recv_multipart()
        while await self._socket.poll(0):  # What the core said before it went still counts.
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        self._close("the router has gone")

    def _receive(self, data: bytes) -> None:
        batch = Batch.FromString(data)
        self._read_bytes += len(data)
        for message in batch.messages:
            self._frontend.take(News.FromString(message))
        if batch.HasField("goodbye"):
            self._close(batch.goodbye)
        elif not batch.messages:
            self.take(Call(cpu_seconds=time.process_time()))
        # The core hears of an ending before any client can, and so before it asks for the metrics.
        elif self._messages or self._read_bytes - self._reported_bytes > REPORT_BYTES:
            self.flush()

    def _close(self, cause: str) -> None:
        self.hang_up(cause)
        self._frontend.hang_up(cause)

    def _send(self, batch: Batch) -> None:
        batch.read_bytes = self._reported_bytes = self._read_bytes
        asyncio.ensure_future(self._socket.send(batch.SerializeToString(), zmq.DONTWAIT)).result()

    def _forget(self) -> None:
        for task in self._tasks:
            task.cancel()
