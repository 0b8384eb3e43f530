"""All that a frontend sees of the core, whether that is in the same process or in another.

To serve a prompt:

    reservation = client.reservation()
    try:
        await reservation.hold(choices, seeds=0)
        ticket = await reservation.seat(request)
        ticket.submit(listener, arrived)
        ...  # The listener hears each step's tokens.
    finally:
        reservation.release(then)  # This aborts what still runs.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count

from paceline.proto import frontend_pb2
from paceline.proto.control_pb2 import Launch, Reloaded
from paceline.proto.frontend_pb2 import Call, News, Status
from paceline.proto.inference_pb2 import RankInfo
from paceline.router import messages
from paceline.router.calls import Calls
from paceline.router.errors import NotReady, RequestError
from paceline.router.link import Peer, dial_core
from paceline.router.request import PauseMode
from paceline.router.tickets import Inbox, Reservation, Ticket
from paceline.router.updates import Load

__all__ = ["CoreClient", "PauseMode", "Reservation", "Ticket", "connect"]


class _Link:
    """This is the frontend's end of its link, to which the core sends its news."""

    def __init__(self, launch: Launch, connect: Callable[[Peer[News]], Peer[Call]]) -> None:
        self.inbox, self.status = Inbox(), Status()
        self.watchers: list[Callable[[], None]] = []
        self.aborters: list[Callable[[int, Sequence[str]], None]] = []
        self.has_status, self.is_lost = asyncio.Event(), asyncio.Event()
        self.cause = ""
        self._launch = launch
        self.calls = Calls(connect(self))

    def take(self, message: News) -> None:
        if self.is_lost.is_set():
            return
        match message.WhichOneof("body"):
            case "tokens":
                self.inbox.take_tokens(message.tokens)
            case "update":
                self.inbox.take_update(message.update)
            case "answer":
                self.calls.take_answer(message.answer)
            case "stopped":
                self.inbox.take_stopped(message.stopped)
            case "new_weights":
                self.inbox.take_new_weights(message.new_weights)
            case "abort_by_name":
                for abort in self.aborters:
                    abort(message.abort_by_name.tenant, message.abort_by_name.request_ids)
            case "roll_call":
                self.calls.tell(Call(present=message.roll_call))
            case "status":
                self._take_status(message.status)

    def hang_up(self, cause: str) -> None:
        if self.is_lost.is_set():
            return
        self.cause = cause
        self.is_lost.set()
        why = f"this frontend has lost its router ({cause}); retry"
        error = messages.write_error(NotReady(why if cause else "the server is shutting down"))
        self.calls.hang_up(cause, error)
        self.inbox.fail_all(error)
        self.status.ready, self.status.health = False, "router gone"
        self._tell_watchers()

    def _take_status(self, status: Status) -> None:
        self.status, self.inbox.fingerprint = status, status.fingerprint
        self._launch.limits.kv_blocks = status.kv_blocks
        self._launch.model.revision = status.build["revision"]
        self._tell_watchers()

    def _tell_watchers(self) -> None:
        self.has_status.set()
        for watcher in self.watchers:
            watcher()


class CoreClient:
    """The core, as a frontend reaches it."""

    def __init__(self, launch: Launch, connect: Callable[[Peer[News]], Peer[Call]]) -> None:
        """In the router's own process, `connect` is the core's `frontends.connect`."""
        # These follow the core's. `kv_blocks` may be 0 until the ranks have sized the pool.
        self.model, self.limits = launch.model, launch.limits
        self._link, self._requests = _Link(launch, connect), count()
        self._calls = self._link.calls

    def reservation(self) -> Reservation:
        return Reservation(self._calls, self._link.inbox, next(self._requests))

    def count_refusal(self, error: RequestError) -> None:
        self._calls.tell(Call(refusal=error.code))

    def note_codec(self, *, works: bool) -> None:
        self._calls.tell(Call(codec_works=works))

    async def abort_everywhere(self, tenant: int, request_ids: Iterable[str]) -> None:
        """Has every frontend, this one too, call what it gave to `on_abort`."""
        names = frontend_pb2.AbortByName(tenant=tenant, request_ids=request_ids)
        await self._calls.ask(Call(abort_by_name=names))

    def on_abort(self, abort: Callable[[int, Sequence[str]], None]) -> None:
        self._link.aborters.append(abort)

    # These concern the link.

    def watch(self, watcher: Callable[[], None]) -> None:
        """Calls `watcher` after each change of the status."""
        self._link.watchers.append(watcher)

    async def connected(self) -> None:
        await self._link.has_status.wait()

    async def lost(self) -> str:
        """Waits until the core is gone or has dropped this frontend, and returns the cause."""
        await self._link.is_lost.wait()
        return self._link.cause

    def close(self) -> None:
        """Fails the open requests, and leaves the core."""
        self._link.hang_up("")

    # These read the latest status that the core has sent.

    @property
    def ranks(self) -> list[RankInfo]:
        return list(self._link.status.ranks)

    @property
    def fingerprint(self) -> str:
        return self._link.status.fingerprint

    @property
    def build(self) -> dict[str, str]:
        """This holds the version, the model's revision and its quantization."""
        build = self._link.status.build
        return {name: build[name] for name in ("version", "revision", "quantization")}

    @property
    def ready(self) -> bool:
        return self._link.status.ready

    @property
    def draining(self) -> bool:
        return self._link.status.draining

    @property
    def health(self) -> str:
        """This is "ok", or a word or two on why the server is not ready."""
        return self._link.status.health

    @property
    def is_paused(self) -> bool:
        return self._link.status.paused

    @property
    def weight_version(self) -> str | None:
        status = self._link.status
        return status.weight_version if status.HasField("weight_version") else None

    # These ask the core.

    async def refresh(self) -> None:
        """Waits until the status shows all that was done before, through any frontend."""
        await self._calls.ask(Call(question=frontend_pb2.QUESTION_UNSPECIFIED))

    async def load(self) -> Load:
        load = (await self._calls.ask(Call(question=frontend_pb2.QUESTION_LOAD))).load
        return Load(load.running, load.waiting, load.waiting_tokens, load.kv_usage)

    async def render_metrics(self) -> bytes:
        return (await self._calls.ask(Call(question=frontend_pb2.QUESTION_METRICS))).metrics

    # These are a trainer's. Each goes on if its caller leaves.

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        pause = frontend_pb2.Pause(mode=mode.value, clear_cache=clear_cache)
        await self._calls.ask(Call(pause=pause))

    async def resume(self) -> None:
        await self._calls.ask(Call(question=frontend_pb2.QUESTION_RESUME))

    async def reset_caches(self, *, even_if_running: bool) -> bool:
        """Returns whether it did."""
        call = Call(reset_caches=frontend_pb2.ResetCaches(even_if_running=even_if_running))
        return (await self._calls.ask(call)).caches_reset

    async def reload(self, folder: str, weight_version: str | None) -> Reloaded:
        call = Call(reload=frontend_pb2.Reload(folder=folder, weight_version=weight_version))
        return (await self._calls.ask(call)).reloaded


@asynccontextmanager
async def connect(launch: Launch, number: int) -> AsyncIterator[CoreClient]:
    """Connects to the core in the router's process, and waits for its status."""
    with dial_core(launch.runtime_folder, number) as connect_to_core:
        client = CoreClient(launch, connect_to_core)
        try:
            await client.connected()
            yield client
        finally:
            client.close()
