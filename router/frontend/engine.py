"""What every API calls: it checks and tokenises requests, submits them, and reads their tokens.

Invariant: every way out of `serve` frees the request's sequences, and logs and counts it once.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import NamedTuple, Protocol

from paceline.proto.control_pb2 import Launch
from paceline.proto.inference_pb2 import (
    GenerateRequest,
    ServerInfoResponse,
    SpeakRequest,
    VerifyRequest,
    VerifyResponse,
)
from paceline.router.client import CoreClient, Ticket
from paceline.router.errors import InvalidRequest, RequestError, UnknownModel
from paceline.router.frontend.input.grammar_gate import GrammarGate
from paceline.router.frontend.input.sampling import MAX_CHOICES
from paceline.router.frontend.input.text_request import TextRequest, confine
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.off_loop import OffLoop
from paceline.router.frontend.output.generation import (
    MAX_HELD_REPLY_BYTES,
    Delivery,
    Generation,
    Verification,
    Waker,
    fit_held_reply,
)
from paceline.router.frontend.output.reply import Reply
from paceline.router.frontend.output.text_reply import TextReply
from paceline.router.frontend.request_log import log_model, log_request
from paceline.router.frontend.speech.speaker import Speaker, SpeechGeneration
from paceline.router.request import Caller, Request

Asked = GenerateRequest | SpeakRequest | VerifyRequest

_GENERATION_FOR: dict[type, type[Generation]] = {
    GenerateRequest: Generation,
    SpeakRequest: SpeechGeneration,
    VerifyRequest: Verification,
}


class Places(Protocol):
    """One request's places in the queue: a `Reservation`, or something that waits for one."""

    async def hold(self, choices: int, seeds: int) -> list[int]: ...

    async def seat(self, request: Request) -> Ticket: ...

    def release(self, then: Callable[[], None]) -> None: ...


class _Seated(NamedTuple):
    """A prompt that has its place in the queue, and waits for the rest of its request."""

    kind: type[Generation]
    replies: list[Reply]
    ticket: Ticket


def _needs_seed(raw: Asked) -> bool:
    return not isinstance(raw, VerifyRequest) and not raw.HasField("seed")


def _is_plain(raw: GenerateRequest | VerifyRequest) -> bool:
    """Tells whether it has no template and no grammar, either of which may take any time."""
    asked = raw.request if isinstance(raw, VerifyRequest) else raw
    return not (asked.HasField("chat") or asked.WhichOneof("structured_output"))


class Engine:
    """Owns each request's text, from its arrival until its reader leaves. It opens no port."""

    def __init__(
        self,
        core: CoreClient,
        launch: Launch,
        off_loop: OffLoop | None = None,
        reserve: Callable[[], Places] | None = None,
    ) -> None:
        self.core, self.model, self.limits = core, core.model, core.limits
        self.validator = Validator(self.model, self.limits)
        self.off_loop, self._reserve = off_loop or OffLoop(), reserve or core.reservation
        self.waker = Waker()  # Whoever starts the engine also runs this.
        self._offline = launch.router.embedded
        # In a script's process, the loggers' levels are the script's and not --log-level.
        level = logging.getLevelNamesMapping().get(launch.logging.level.upper(), logging.NOTSET)
        self._logs = level <= logging.INFO
        self._log_request = log_request if self._logs else lambda *_: None
        self._grammars = GrammarGate(self.model)
        self._speaker = Speaker(launch, self.validator) if self.model.HasField("speech") else None

    @property
    def speaker(self) -> Speaker:
        if self._speaker is None:
            raise InvalidRequest("this model writes text, and cannot speak")
        return self._speaker

    def info(self) -> ServerInfoResponse:
        return ServerInfoResponse(
            model=self.model.name,
            version=version("paceline"),
            vocab_size=self.model.vocab_size,
            max_model_len=self.validator.max_length,
            max_drafts=self.limits.max_drafts,
            ranks=self.core.ranks,
            quantization=self.model.quantization,
            revision=self.model.revision,
            system_fingerprint=self.core.fingerprint,
        )

    def check_model(self, name: str) -> None:
        """A request that names none means this one."""
        if name and name not in (served := self.model.name, *self.model.other_names):
            message = f"that model is not served here: {served!r} is, and not {name!a:.80}"
            raise UnknownModel(message, "model")

    async def start(self) -> None:
        if self._logs:
            log_model(self.model, self.core.build)
        if self._speaker:
            await self._speaker.start()

    async def aclose(self) -> None:
        """Ends the processes that it has started."""
        await self._grammars.close()
        if self._speaker:
            await self._speaker.close()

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
        reservation = self._reserve()
        try:
            # A greedy request has no use for its seed, but takes its turn under --seed.
            seeds = iter(await reservation.hold(choices, sum(map(_needs_seed, requests))))
            seated = []
            for raw in requests:
                seed = next(seeds) if _needs_seed(raw) else 0
                replies = await self._accept(raw, caller.tenant, seed, choices, whole)
                ticket = await reservation.seat(replies[0].request)
                seated.append(_Seated(_GENERATION_FOR[type(raw)], replies, ticket))
            generations = self._generations(seated, whole)
            check(generations)
            started = generations
            for generation in started:
                generation.start(caller.arrived)
            try:
                yield started
            finally:
                for generation in started:
                    generation.close()
        except RequestError as error:
            failure = error
            error.note_recorded()
            if not started:
                self.core.count_refusal(error)
            raise
        finally:
            log = partial(self._log_request, caller.request_id, caller.arrived, started, failure)
            reservation.release(then=log)

    async def verify(self, caller: Caller, request: VerifyRequest) -> VerifyResponse:
        """Says whether this model made a reply."""

        def check(generations: list[Generation]) -> None:
            if request.system_fingerprint not in ("", ours := generations[0].fingerprint):
                raise InvalidRequest(
                    f"the reply has another system_fingerprint than this server's, {ours}, "
                    "so its tokens need not be this model's",
                    "system_fingerprint",
                )

        async with self.serve(caller, request, check=check, whole=True) as (verification,):
            await verification.whole()
        assert isinstance(verification, Verification)
        return VerifyResponse(
            verified=verification.first_mismatch is None,
            first_mismatch=verification.first_mismatch,
            system_fingerprint=verification.fingerprint,
        )

    def record_refusal(self, request_id: str, arrived: float, error: RequestError) -> None:
        """Logs and counts an error that an API is about to send, unless `serve` has."""
        if not error.recorded:
            self.core.count_refusal(error)
            self._log_request(request_id, arrived, (), error)

    async def _accept(
        self, raw: Asked, tenant: int, fresh_seed: int, choices: int, whole: bool
    ) -> list[Reply]:
        """Returns a reply for each choice. `choices` counts those of all the request's prompts."""
        if isinstance(raw, SpeakRequest):
            return [await self.speaker.accept(raw, tenant, fresh_seed, self.off_loop)]

        def prepare() -> tuple[TextRequest, list[Reply]]:
            if isinstance(raw, VerifyRequest):
                request = self.validator.validate_expected(raw)
            else:
                request = self.validator.validate(raw, fresh_seed)
                most = max(MAX_HELD_REPLY_BYTES, self.limits.max_unread_bytes) // choices
                fit_held_reply(request, most, whole=whole, may_lower=not raw.max_tokens)
            confine(request.parameters, tenant, offline=self._offline)
            tokenizer = self.validator.tokenizer
            return request, [TextReply(each, tokenizer) for each in request.choices()]

        is_quick = choices == 1 and _is_plain(raw)
        run = self.off_loop.unless_small if is_quick else self.off_loop
        request, replies = await run(prepare, raw.ByteSize())
        if grammar := request.parameters.grammar:
            asked = raw.request if isinstance(raw, VerifyRequest) else raw
            field = "tools" if request.tools else asked.WhichOneof("structured_output")
            grammar = await self._grammars.let_in(str(field), grammar)
            for reply in replies:
                reply.request.parameters.grammar = grammar
        return replies

    def _generations(self, seated: list[_Seated], whole: bool) -> list[Generation]:
        delivery = Delivery(
            self.waker,
            self.core.fingerprint,
            answered_together=[reply for each in seated for reply in each.replies],
            most_unread=None if whole else self.limits.max_unread_bytes,
        )
        return [each.kind(each.replies, each.ticket, delivery) for each in seated]
