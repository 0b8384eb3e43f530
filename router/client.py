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

Invariant: the core may run on past a stop string, so a choice's tokens, drafts and ending are
counted here, from what its listener keeps.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count

from paceline.proto import frontend_pb2
from paceline.proto.control_pb2 import Launch, Reloaded
from paceline.proto.frontend_pb2 import Answer, Call, News, Statistics, Status, Stopped, Tokens
from paceline.proto.inference_pb2 import RankInfo
from paceline.router import messages
from paceline.router.errors import Aborted, NotReady, RequestError
from paceline.router.link import Peer, dial_core
from paceline.router.messages import STREAM_STEP, WANTS_LOGPROBS
from paceline.router.request import PauseMode, Request
from paceline.router.updates import ChoiceStatistics, Ending, Listener, Load, TokenUpdate

__all__ = ["CoreClient", "PauseMode", "Reservation", "Ticket", "connect"]


class _Calls:
    """Makes a frontend's calls, and matches the answers to them."""

    def __init__(self, core: Peer[Call]) -> None:
        self.tell, self._core = core.take, core
        self._numbers = count(1)
        self._unanswered: dict[int, Callable[[Answer], None]] = {}
        self._last_answer: Answer | None = None  # Once the core is gone, all calls get this.

    def ask_then(self, call: Call, then: Callable[[Answer], None]) -> None:
        if self._last_answer:
            then(self._last_answer)
            return
        call.number = number = next(self._numbers)
        self._unanswered[number] = then
        self.tell(call)

    async def ask(self, call: Call) -> Answer:
        """A core in the same process answers at once, so that this takes no turn of the loop."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.ask_then(call, lambda answer: None if future.done() else future.set_result(answer))
        if (answer := await future).HasField("error"):
            raise messages.read_error(answer.error)
        return answer

    def take_answer(self, answer: Answer) -> None:
        self._unanswered.pop(answer.call)(answer)

    def hang_up(self, cause: str, error: RequestError) -> None:
        self._core.hang_up(cause)
        self._last_answer = Answer(error=messages.write_error(error))
        while self._unanswered:
            self._unanswered.popitem()[1](self._last_answer)


class _Stream:
    """What has come of one choice."""

    def __init__(self, ticket: "Ticket", choice: int, queued: Statistics) -> None:
        self.ticket, self.choice = ticket, choice
        self.tokens: list[int] = []
        self.ending: Ending | None = None
        self.last_token = 0.0
        self.drafted = 0
        self.accepted: Counter[int] = Counter()
        self.statistics = queued  # These are the latest from the core.

    def note_drafts(self, drafted: int, length_before: int) -> None:
        """Call it once the listener has had its chance to trim the step's tokens."""
        self.drafted += drafted
        self.accepted[max(len(self.tokens) - length_before - 1, 0)] += 1

    def note_statistics(self, statistics: Statistics) -> None:
        if self.ending is None:
            self.statistics, self.last_token = statistics, statistics.last_token


class _Inbox:
    """Hands the core's news to the listeners that still want it."""

    def __init__(self) -> None:
        self.tickets: dict[int, tuple[Ticket, Listener]] = {}
        self.streams: dict[int, tuple[_Stream, Callable[[TokenUpdate], None]]] = {}
        self._next_stream = 0

    def number_streams(self, request: Request) -> range:
        first = self._next_stream + (WANTS_LOGPROBS if request.options.HasField("logprobs") else 0)
        self._next_stream += STREAM_STEP * max(request.options.n, 1)
        return range(first, self._next_stream, STREAM_STEP)

    def take_tokens(self, message: Tokens) -> None:
        """This loop runs for every token of the frontend."""
        tokens, logprobs, now = messages.read_tokens(message), message.logprobs[:], message.time
        find, end, scored = self.streams.get, 0, 0
        numbers = messages.read_streams(message)
        for number, new, drafted in zip(numbers, message.counts, message.drafted, strict=True):
            start, end = end, end + new
            scores: Sequence[bytes] = ()
            if number & WANTS_LOGPROBS:
                scores, scored = logprobs[scored : scored + new], scored + new
            if found := find(number):
                stream, on_update = found
                own, before = tokens[start:end], len(stream.tokens)
                stream.tokens += own
                stream.last_token = now
                on_update(TokenUpdate(stream.choice, own, None, scores, None, (), b"", drafted))
                if drafted:
                    stream.note_drafts(drafted, before)

    def take_update(self, message: frontend_pb2.Update) -> None:
        if not (found := self.streams.get(message.stream)):
            return
        stream, on_update = found
        update = messages.read_update(message, stream.choice, stream.ticket.codebooks)
        before = len(stream.tokens)
        stream.tokens += update.tokens
        stream.note_statistics(message.statistics)
        on_update(update)
        if update.drafted:
            stream.note_drafts(update.drafted, before)
        if update.ending and stream.ending is None:
            stream.ticket.trim(stream.choice, len(stream.tokens), update.ending)

    def take_stopped(self, message: Stopped) -> None:
        if not (found := self.tickets.get(message.prompt)):
            return
        ticket, listener = found
        ticket.note_statistics(message.statistics)
        ticket.stop_listening()
        if message.HasField("error"):
            listener.on_error(messages.read_error(message.error))
        else:
            listener.on_abort()

    def take_new_weights(self, message: frontend_pb2.NewWeights) -> None:
        if found := self.tickets.get(message.prompt):
            _, listener = found
            listener.on_new_weights(message.fingerprint)


class Ticket:
    """A frontend's hold on one prompt and its choices."""

    def __init__(self, link: "_Link", numbers: range, codebooks: int) -> None:
        self.number, self.codebooks = numbers.start, codebooks
        self.has_failed = False
        self._link, self._numbers = link, numbers
        self._streams: list[_Stream] = []
        self._arrived = 0.0

    @property
    def is_unfinished(self) -> bool:
        return any(stream.ending is None for stream in self._streams)

    def submit(self, listener: Listener, arrived: float) -> None:
        """Queues the prompt. `listener` hears of it from now until the reservation ends."""
        link, queued = self._link, Statistics(queued=time.monotonic())
        self._arrived = arrived
        self._streams = [_Stream(self, choice, queued) for choice in range(len(self._numbers))]
        if link.is_lost.is_set():
            listener.on_error(link.refusal())
            return
        link.inbox.tickets[self.number] = self, listener
        for number, stream in zip(self._numbers, self._streams, strict=True):
            link.inbox.streams[number] = stream, listener.on_update
        call = Call()
        start = call.start
        start.prompt, start.arrived, start.fingerprint = self.number, arrived, link.fingerprint
        link.calls.tell(call)

    def trim(self, choice: int, length: int, ending: Ending) -> None:
        """Ends one choice after its first `length` tokens, as a stop string does."""
        stream = self._streams[choice]
        del stream.tokens[length:]
        stream.ending = ending
        self._link.inbox.streams.pop(self._numbers[choice], None)
        if not self.codebooks:  # Speech finishes only once its audio has been made.
            self._finish(stream, ending)

    def abort(self) -> None:
        """Ends every choice, with no further word to the listener."""
        if self.stop_listening():
            self._link.calls.tell(Call(abort=self.number))

    def close(self, error: RequestError | None, *, owes_audio: bool) -> None:
        """Says how the request ended, for the metrics. Call it once, before the release."""
        self.has_failed = error is not None and not isinstance(error, Aborted)
        if self.codebooks and not owes_audio:
            for stream in self._streams:
                if stream.ending:
                    self._finish(stream, stream.ending)

    def statistics(self, choice: int) -> ChoiceStatistics:
        stream = self._streams[choice]
        return ChoiceStatistics(
            times=messages.read_times(stream.statistics, self._arrived, stream.last_token),
            cached_tokens=stream.statistics.cached_tokens,
            drafted=stream.drafted,
            accepted=dict(stream.accepted),
            preemptions=stream.statistics.preemptions,
        )

    def tokens(self, choice: int) -> list[int]:
        """Returns all that a choice has generated so far."""
        return self._streams[choice].tokens[:]

    def note_statistics(self, statistics: Iterable[Statistics]) -> None:
        """Takes one entry for each choice, and leaves the rest."""
        for stream, each in zip(self._streams, statistics, strict=False):
            stream.note_statistics(each)

    def stop_listening(self) -> bool:
        """Returns whether anyone was listening."""
        inbox = self._link.inbox
        for number in self._numbers:
            inbox.streams.pop(number, None)
        return inbox.tickets.pop(self.number, None) is not None

    def _finish(self, stream: _Stream, ending: Ending) -> None:
        call = Call()
        finish = call.finish
        finish.prompt, finish.choice, finish.time = self.number, stream.choice, stream.last_token
        finish.length, finish.ending = len(stream.tokens), ending.value
        self._link.calls.tell(call)


class Reservation:
    """One request's places in the queue, which it holds while its prompts are prepared."""

    def __init__(self, link: "_Link", number: int) -> None:
        self._link, self._number = link, number
        self._tickets: list[Ticket] = []

    async def hold(self, choices: int, seeds: int) -> list[int]:
        """Takes places, unless the server is closed or full. Returns so many fresh seeds."""
        call = Call()
        call.reserve.request, call.reserve.choices = self._number, choices
        call.reserve.seeds = seeds
        return (await self._link.calls.ask(call)).seeds[:]

    async def seat(self, request: Request) -> Ticket:
        """Adds a prompt with all its choices, or refuses it if too many tokens would wait."""
        numbers, call = self._link.inbox.number_streams(request), Call()
        call.seat.request, call.seat.prompt = self._number, numbers.start
        messages.write_request(request, call.seat)
        await self._link.calls.ask(call)
        self._tickets.append(ticket := Ticket(self._link, numbers, request.parameters.codebooks))
        return ticket

    def release(self, then: Callable[[], None]) -> None:
        """Frees all that it holds, and calls `then` once its tickets' statistics are final."""
        call = Call()
        call.release.request = self._number
        for ticket in self._tickets:
            ticket.stop_listening()
            if ticket.has_failed:
                call.release.failed_prompts.append(ticket.number)

        def take_statistics(answer: Answer) -> None:
            statistics = iter(answer.statistics)
            for ticket in self._tickets:
                ticket.note_statistics(statistics)
            then()

        if any(ticket.is_unfinished for ticket in self._tickets):
            self._link.calls.ask_then(call, take_statistics)
        else:
            self._link.calls.tell(call)
            then()


class _Link:
    """A frontend's end of its link: the core's `Peer`."""

    def __init__(self, launch: Launch, connect: Callable[[Peer[News]], Peer[Call]]) -> None:
        self.inbox, self.status = _Inbox(), Status()
        self.watchers: list[Callable[[], None]] = []
        self.aborters: list[Callable[[int, Sequence[str]], None]] = []
        self.has_status, self.is_lost = asyncio.Event(), asyncio.Event()
        self.cause = ""
        self._launch = launch
        self.calls = _Calls(connect(self))

    @property
    def fingerprint(self) -> str:
        return self.status.fingerprint

    def refusal(self) -> RequestError:
        """Returns a new error for a request that finds the link lost."""
        if not self.cause:
            return NotReady("the server is shutting down")
        return NotReady(f"this frontend has lost its router ({self.cause}); retry")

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
            case "status":
                self._take_status(message.status)

    def hang_up(self, cause: str) -> None:
        if self.is_lost.is_set():
            return
        self.cause = cause
        self.is_lost.set()
        error = self.refusal()
        self.calls.hang_up(cause, error)
        for prompt in list(self.inbox.tickets):
            self.inbox.take_stopped(Stopped(prompt=prompt, error=messages.write_error(error)))
        self.status.ready, self.status.health = False, "router gone"
        self._tell_watchers()

    def _take_status(self, status: Status) -> None:
        self.status = status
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
        return Reservation(self._link, next(self._requests))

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
        return self._link.fingerprint

    @property
    def build(self) -> dict[str, str]:
        """This holds the version, the model's revision and its quantization."""
        return dict(sorted(self._link.status.build.items(), reverse=True))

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
