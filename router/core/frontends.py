"""The core's end of each frontend's link: it takes their calls, and keeps what each one holds.

Invariants:
- Losing a frontend frees all its requests, and touches nobody else's. What it asked of the whole
  server, such as a pause or a reload, is still carried out.
- A status is sent before any answer that depends on it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from typing import NamedTuple

from paceline.proto import frontend_pb2
from paceline.proto.control_pb2 import Limits
from paceline.proto.frontend_pb2 import Answer, Call, Finish, News, Reserve, Seat
from paceline.router import messages
from paceline.router.core.jobs import Job, Party, Route, WaitingRoom
from paceline.router.core.metrics import Census, Metrics
from paceline.router.core.roll_calls import RollCalls
from paceline.router.core.scheduling.scheduler import Scheduler
from paceline.router.core.status import Status
from paceline.router.core.training import Pauser, Reloads
from paceline.router.errors import Overloaded, RequestError, kind_of
from paceline.router.link import Peer
from paceline.router.messages import Integers
from paceline.router.request import PauseMode, fresh_seeds
from paceline.router.updates import Ending

logger = logging.getLogger(__name__)

MOST_TRAINING_CALLS = 1024


class Parts(NamedTuple):
    """The parts of the core that frontends reach."""

    limits: Limits
    status: Status
    scheduler: Scheduler
    room: WaitingRoom
    pauser: Pauser
    reloads: Reloads
    metrics: Metrics


class Frontends:
    """All the frontends that are connected, by their numbers."""

    def __init__(self, parts: Parts, wanted: int) -> None:
        self.seeds = fresh_seeds(parts.status.model)
        self.roll_calls = RollCalls()
        self._parts, self._wanted = parts, wanted
        self._sessions: dict[int, _Session] = {}
        self._lost = 0
        self._training_calls: set[asyncio.Task[None]] = set()
        parts.status.watch(lambda: self.tell_all(self._status_news()))

    def connect(self, frontend: Peer[News], number: int = 0) -> Peer[Call]:
        """Takes a frontend, in place of any earlier one of that number."""
        if earlier := self._sessions.get(number):
            earlier.hang_up("another took its place")
        session = self._sessions[number] = _Session(self, self._parts, frontend, number)
        frontend.take(self._status_news())
        return session

    def census(self) -> Census:
        sessions = sorted(self._sessions.items())
        return Census(
            wanted=self._wanted,
            lost=self._lost,
            open_requests={number: each.open_requests for number, each in sessions},
            cpu_seconds={number: each.cpu_seconds for number, each in sessions if each.cpu_seconds},
        )

    def send_tokens(
        self,
        frontend: int,
        streams: Integers,
        counts: Integers,
        drafted: Integers,
        tokens: Integers,
        logprobs: Sequence[bytes],
        now: float,
    ) -> None:
        """Sends a step's ordinary tokens to one frontend.

        `counts` and `drafted` have an entry for each stream. `logprobs` has one for each token of
        the streams that want them.
        """
        if session := self._sessions.get(frontend):
            packed = messages.write_tokens(streams, counts, drafted, tokens, logprobs, now)
            session.frontend.take(News(tokens=packed))

    def tell_all(self, news: News) -> None:
        for session in list(self._sessions.values()):
            session.frontend.take(news)

    @property
    def are_several(self) -> bool:
        return len(self._sessions) > 1

    def call_roll(self, then: Callable[[], None]) -> None:
        """A lone frontend's calls arrive in order, so it has nothing more to be heard."""
        if self.are_several:
            self.tell_all(News(roll_call=self.roll_calls.begin(self._sessions, then)))
        else:
            then()

    def carry_out(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs a trainer's call to its end, even if its frontend is lost."""
        if len(self._training_calls) == MOST_TRAINING_CALLS:
            raise Overloaded(f"{MOST_TRAINING_CALLS} training calls are under way; retry later")
        self._training_calls.add(task := asyncio.ensure_future(work()))
        task.add_done_callback(self._training_calls.discard)

    def note_left(self, number: int, cause: str) -> None:
        del self._sessions[number]
        self.roll_calls.note_left(number)
        self._parts.status.note_codec(number, works=True)
        if cause:
            self._lost += 1
            logger.warning("a frontend was lost", extra={"frontend": number, "cause": cause})

    def _status_news(self) -> News:
        status = self._parts.status
        message = frontend_pb2.Status(
            health=status.describe(),
            ready=status.ready,
            draining=status.draining,
            paused=status.is_paused,
            fingerprint=status.fingerprint,
            weight_version=status.weight_version,
            build=status.build,
            ranks=status.ranks,
            kv_blocks=self._parts.limits.kv_blocks,
        )
        return News(status=message)


class _Session:
    """One frontend's requests, from when it connects until either end hangs up."""

    def __init__(
        self, frontends: Frontends, parts: Parts, frontend: Peer[News], number: int
    ) -> None:
        self.frontend = frontend
        self.cpu_seconds = 0.0  # Only a frontend with a process of its own reports them.
        self._frontends, self._parts, self._number = frontends, parts, number
        self._parties: dict[int, Party] = {}
        self._jobs: dict[int, Job] = {}
        self._is_open = True

    @property
    def open_requests(self) -> int:
        return len(self._parties)

    def take(self, message: Call) -> None:
        if not self._is_open:
            return
        news = News()
        try:
            if message.WhichOneof("body") in ("pause", "reset_caches", "reload"):
                self._frontends.carry_out(lambda: self._train(message))
                return
            if message.question == frontend_pb2.QUESTION_METRICS:
                self._frontends.call_roll(then=lambda: self._answer_scrape(message))
                return
            self._obey(message, news.answer)
        except RequestError as error:
            is_full = isinstance(error, Overloaded)
            if is_full and self._frontends.are_several and not message.is_repeated:
                news.answer.ask_again = True
                self._frontends.call_roll(then=lambda: self._answer(message, news))
                return
            news.answer.error.CopyFrom(messages.write_error(error))
        self._answer(message, news)

    def hang_up(self, cause: str) -> None:
        if not self._is_open:
            return
        self._is_open = False
        for request in list(self._parties):
            self._release(request, failed_prompts=())
        self._frontends.note_left(self._number, cause)
        self.frontend.hang_up(cause)

    def _answer(self, call: Call, news: News) -> None:
        if call.number and self._is_open:
            news.answer.call = call.number
            self.frontend.take(news)

    def _answer_scrape(self, call: Call) -> None:
        self._answer(call, News(answer=Answer(metrics=self._parts.metrics.render())))

    def _obey(self, call: Call, answer: Answer) -> None:
        parts = self._parts
        match call.WhichOneof("body"):
            case "reserve":
                self._reserve(call.reserve, answer)
            case "seat":
                self._seat(call.seat)
            case "start":
                job = self._jobs[call.start.prompt]
                job.start(call.start.arrived, call.start.fingerprint)
                job.change_weights(parts.status.fingerprint)  # A reload may have overtaken it.
            case "finish":
                self._finish(call.finish)
            case "abort":
                self._jobs[call.abort].stop()
            case "release":
                if call.number:
                    for job in self._parties[call.release.request].jobs:
                        answer.statistics.extend(job.statistics())
                self._release(call.release.request, call.release.failed_prompts)
            case "refusal":
                parts.metrics.observe_refusal(kind_of(call.refusal))
            case "abort_by_name":
                self._frontends.tell_all(News(abort_by_name=call.abort_by_name))
            case "present":
                self._frontends.roll_calls.note_answer(self._number, call.present)
            case "cpu_seconds":
                self.cpu_seconds = call.cpu_seconds
            case "codec_works":
                parts.status.note_codec(self._number, works=call.codec_works)
            case "question" if call.question == frontend_pb2.QUESTION_LOAD:
                answer.load.CopyFrom(frontend_pb2.Load(**asdict(parts.scheduler.load())))
            case "question" if call.question == frontend_pb2.QUESTION_RESUME:
                parts.pauser.resume()

    def _reserve(self, reserve: Reserve, answer: Answer) -> None:
        self._parts.status.check_open()
        self._parties[reserve.request] = self._parts.room.open_party(reserve.choices)
        for _ in range(reserve.seeds):
            answer.seeds.append(next(self._frontends.seeds))

    def _seat(self, seat: Seat) -> None:
        party, choices = self._parties[seat.request], messages.read_request(seat).choices()
        route = Route(self.frontend, self._number, seat.prompt)
        self._jobs[seat.prompt] = self._parts.room.seat(party, choices, route)

    def _finish(self, finish: Finish) -> None:
        job, ending = self._jobs[finish.prompt], Ending(finish.ending)
        job.finish(finish.choice, finish.length, ending)
        if ending is not Ending.ERROR:
            sequence = job.sequences[finish.choice]
            self._parts.metrics.observe_finish(sequence, finish.length, ending, finish.time)

    def _release(self, request: int, failed_prompts: Sequence[int]) -> None:
        """A request that was refused its places has nothing to free."""
        if not (party := self._parties.pop(request, None)):
            return
        failed = set(failed_prompts)
        for job in party.jobs:
            del self._jobs[job.number]
            self._parts.metrics.observe_unfinished(job.unfinished, failed=job.number in failed)
        self._parts.room.close_party(party)

    async def _train(self, call: Call) -> None:
        parts, news = self._parts, News()
        try:
            match call.WhichOneof("body"):
                case "pause":
                    parts.status.check_open()
                    mode = PauseMode(call.pause.mode)
                    await parts.pauser.pause(mode, clear_cache=call.pause.clear_cache)
                case "reset_caches":
                    forced = call.reset_caches.even_if_running
                    was_reset = await parts.pauser.reset_caches(even_if_running=forced)
                    news.answer.caches_reset = was_reset
                case "reload":
                    parts.status.check_open()
                    reload = call.reload
                    label = reload.weight_version if reload.HasField("weight_version") else None
                    news.answer.reloaded.CopyFrom(await parts.reloads.reload(reload.folder, label))
        except RequestError as error:
            news.answer.error.CopyFrom(messages.write_error(error))
        self._answer(call, news)
