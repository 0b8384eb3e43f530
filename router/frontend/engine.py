"""What an API adapter calls: requests in, streams of committed tokens out.

Invariants: the engine never waits on a client, and every way out of `serve` frees its sequences.
It outlives the ranks: while they restart, its sequences wait.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from importlib.metadata import version
from itertools import islice
from typing import NoReturn

from paceline.proto.control_pb2 import Limits, Model
from paceline.proto.inference_pb2 import (
    GenerateRequest,
    RankInfo,
    ServerInfoResponse,
    SpeakRequest,
    VerifyRequest,
)
from paceline.proto.wire_pb2 import Result
from paceline.router.core.lane import Lane
from paceline.router.core.metrics import Metrics
from paceline.router.core.scheduling.quarantine import MOST_STRIKES
from paceline.router.core.scheduling.scheduler import Scheduler
from paceline.router.core.scheduling.sequence import Sequence
from paceline.router.core.status import State, fingerprint_of
from paceline.router.errors import (
    GenerationFailed,
    InvalidRequest,
    NotReady,
    RequestError,
    UnknownModel,
)
from paceline.router.frontend.input.grammar_gate import GrammarGate
from paceline.router.frontend.input.sampling import MAX_CHOICES
from paceline.router.frontend.input.text_request import TextRequest, confine
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.off_loop import OffLoop
from paceline.router.frontend.output.checked_reply import CheckedReply
from paceline.router.frontend.output.generation import (
    MAX_HELD_REPLY_BYTES,
    Generation,
    fit_held_reply,
)
from paceline.router.frontend.output.text_reply import TextReply
from paceline.router.frontend.request_log import log_model, log_request
from paceline.router.frontend.speech.speaker import Speaker
from paceline.router.frontend.waiting_room import WaitingRoom
from paceline.router.request import Caller

_READERS_AT_A_TIME = 2

Asked = GenerateRequest | SpeakRequest | VerifyRequest


class Engine:
    """Owns each request from its arrival until its reader leaves. It opens no port."""

    def __init__(
        self,
        model: Model,
        limits: Limits,
        validator: Validator,
        scheduler: Scheduler,
        speaker: Speaker | None,
        *,
        offline: bool,
    ) -> None:
        self.model, self.limits, self._offline = model, limits, offline
        self.validator, self.scheduler, self._speaker = validator, scheduler, speaker
        self.state = State()
        self.fingerprint = ""  # until the ranks have said what they run on
        self._room = WaitingRoom(limits, scheduler)
        self.metrics = Metrics(model, limits, scheduler, self.state, self._room)
        self.off_loop = OffLoop()
        self._grammars = GrammarGate(model)
        self.wakeup = asyncio.Event()  # the scheduler may have a new plan
        self._generations: dict[Sequence, Generation] = {}
        self._to_wake: dict[Generation, None] = {}
        self._has_news = asyncio.Event()
        self._ranks: list[RankInfo] = []
        self._blamed_restarts = 0
        self.excuse_restarts: Callable[[int], None] = lambda _: None

    @property
    def ready(self) -> bool:
        return self.state.warm and not (self.state.draining or self.state.codec_down)

    @property
    def speaker(self) -> Speaker:
        if self._speaker is None:
            raise InvalidRequest("this model writes text, and cannot speak")
        return self._speaker

    @property
    def open_generations(self) -> list[Generation]:
        return [each for each in dict.fromkeys(self._generations.values()) if not each.ended]

    def info(self) -> ServerInfoResponse:
        return ServerInfoResponse(
            model=self.model.name,
            version=version("paceline"),
            vocab_size=self.model.vocab_size,
            max_model_len=self.validator.max_length,
            max_drafts=self.limits.max_drafts,
            ranks=self._ranks,
            quantization=self.model.quantization,
            revision=self.model.revision,
            system_fingerprint=self.fingerprint,
        )

    def check_model(self, name: str) -> None:
        """A request that names none means this one."""
        if name and name not in (served := self.model.name, *self.model.other_names):
            message = f"that model is not served here: {served!r} is, and not {name!a:.80}"
            raise UnknownModel(message, "model")

    async def start(self) -> None:
        log_model(self.model)
        if self._speaker:
            await self._speaker.start()

    async def run_ranks(self, lane: Lane, on_warm: Callable[[], Awaitable[None]]) -> None:
        """Steps one incarnation's ranks, until they fail or this is cancelled. Closes `lane`."""
        try:
            ready = await lane.wait_for_ranks()
            self._ranks = list(ready.ranks)
            self.fingerprint = fingerprint_of(self.model, ready.architecture)
            self.limits.kv_blocks = self._ranks[0].kv_cache_tokens // self.limits.block_rows
            self.scheduler.allocator.empty_caches()
            self.state.set_warm(True)
            await on_warm()
            await lane.run(self.scheduler, self.wakeup, self._settled)
        finally:
            lane.close()
            self._lose_ranks()

    async def wake_readers(self) -> NoReturn:
        """Wakes readers a few at a time, so that the lane never queues behind all their writes.

        A busy router thus sends fewer, larger messages, and rank 0 does not slow down.
        """
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            while self._to_wake:
                for generation in list(islice(self._to_wake, _READERS_AT_A_TIME)):
                    del self._to_wake[generation]
                    generation.news.set()
                await asyncio.sleep(0)

    async def drain(self, seconds: float) -> int:
        """Refuses new requests and lets the open ones finish. Returns how many it had to cut."""
        self.state.draining, give_up = True, time.monotonic() + seconds
        while self._room.open_choices and time.monotonic() < give_up:
            await asyncio.sleep(0.02)
        cut = set(self._generations.values())
        for generation in cut:
            self.fail(generation, NotReady("the server shut down first (--drain-timeout)"))
        return len(cut)

    @asynccontextmanager
    async def serve(
        self,
        caller: Caller,
        *requests: Asked,
        check: Callable[[list[Generation]], None] = lambda _: None,
        whole: bool = False,
    ) -> AsyncIterator[list[Generation]]:
        """Starts all the requests, or refuses them all, as `check` may once it has seen them.

        With `whole`, their replies are held until they end, and are not streamed.
        """
        choices = sum(min(getattr(raw, "n", 0) or 1, MAX_CHOICES) for raw in requests)
        started, failure = list[Generation](), None
        try:
            self.check_open()
            with self._room.party(choices) as party:
                for raw in requests:
                    self._room.seat(party, await self._accept(raw, caller.tenant, choices, whole))
                replies = [reply for generation in party for reply in generation.replies]
                for generation in party:
                    generation.fingerprint, generation.answered_together = self.fingerprint, replies
                check(party)
                started, now = party, time.monotonic()
                for generation in started:
                    for sequence in generation.sequences:
                        sequence.times.arrived, sequence.times.queued = caller.arrived, now
                    self._start(generation, generation.sequences[:1])
                yield started
        except RequestError as error:
            failure, error.recorded = error, True
            if not started:
                self.metrics.observe_refusal(error)
            raise
        finally:
            for generation in started:
                self._stop(generation)
                self.metrics.observe_end(generation)
            log_request(caller.request_id, caller.arrived, started, failure)

    def record_refusal(self, request_id: str, arrived: float, error: RequestError) -> None:
        """Logs and counts an error that an API is about to send, unless `serve` has."""
        if not error.recorded:
            self.metrics.observe_refusal(error)
            log_request(request_id, arrived, (), error)

    def fail(self, generation: Generation, error: RequestError) -> None:
        if not generation.settled:
            generation.fail(error)
            self._stop(generation)

    def abort(self, generation: Generation) -> None:
        generation.abort()
        self._stop(generation)

    def _stop(self, generation: Generation) -> None:
        generation.held = []
        for sequence in generation.sequences:
            self._generations.pop(sequence, None)
            self.scheduler.remove(sequence)
        self.wakeup.set()

    def _lose_ranks(self) -> None:
        self.state.set_warm(False)
        for sequence in self.scheduler.lose_ranks():
            sequence.crashes += 1
            if sequence.strikes == MOST_STRIKES and sequence in self._generations:
                cause = f"the ranks failed {MOST_STRIKES} times on this request, the last alone"
                self._blamed_restarts += MOST_STRIKES
                self.fail(self._generations[sequence], GenerationFailed(cause))

    def check_open(self) -> None:
        if self.state.draining:
            raise NotReady("the server is shutting down")
        if not self._ranks:
            raise NotReady("the model is still loading")

    async def _accept(self, raw: Asked, tenant: int, choices: int, whole: bool) -> Generation:
        """`choices` counts those of all the prompts that came together."""
        if isinstance(raw, SpeakRequest):
            return await self.speaker.accept(raw, tenant, self.off_loop)

        def prepare() -> tuple[TextRequest, Generation]:
            if isinstance(raw, VerifyRequest):
                request = self.validator.validate_expected(raw)
            else:
                request = self.validator.validate(raw)
                most = max(MAX_HELD_REPLY_BYTES, self.limits.max_unread_bytes) // choices
                fit_held_reply(request, most, whole=whole, may_lower=not raw.max_tokens)
            confine(request.parameters, tenant, offline=self._offline)
            kind = CheckedReply if request.parameters.expected_tokens else TextReply
            replies = (kind(each, self.validator.tokenizer) for each in request.choices())
            return request, Generation(replies, self.limits.max_unread_bytes, whole=whole)

        request, generation = await self.off_loop(prepare, raw.ByteSize())
        if grammar := request.parameters.grammar:
            asked = raw.request if isinstance(raw, VerifyRequest) else raw
            field = "tools" if request.tools else asked.WhichOneof("structured_output")
            grammar = await self._grammars.let_in(str(field), grammar)
            for sequence in generation.sequences:
                sequence.request.parameters.grammar = grammar
        return generation

    def _start(self, generation: Generation, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._generations[sequence] = generation
            self.scheduler.add(sequence, party=generation.answered_together[0])
        self.wakeup.set()

    def _settled(self, result: Result, changed: dict[Sequence, int]) -> None:
        self.metrics.observe_step(result)
        if self._blamed_restarts and changed:  # so the ranks themselves are sound
            self.excuse_restarts(self._blamed_restarts)
            self._blamed_restarts = 0
        for sequence, tokens in changed.items():
            self.metrics.observe_tokens(self._generations[sequence], sequence, tokens)
        for sequence, tokens in changed.items():
            if (generation := self._generations.get(sequence)) is None:
                continue  # another of its choices has just failed
            generation.note(sequence.request.choice, tokens)
            if generation.error:
                self._stop(generation)
            elif generation.held:
                self._start(generation, generation.held)
                generation.held = []
            if generation.streams or generation.ended:
                self._to_wake[generation] = None
        self._has_news.set()
