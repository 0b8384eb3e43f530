"""Speech adds two things on either side of the core: a voice's codes before, and audio after.

Invariant: chunks begin at fixed frames, so a reply's audio does not depend on how its rows arrived,
nor on whether it is streamed.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from paceline.proto.control_pb2 import CodecJob, Launch
from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    SpeakRequest,
    SpeakResponse,
)
from paceline.proto.tokens import LONGEST_CHUNK, SAMPLE_RATE, SpeechIds, unpack
from paceline.router.client import Ticket
from paceline.router.errors import GenerationFailed, InvalidRequest, RequestError
from paceline.router.frontend.input.text_request import confine
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.off_loop import OffLoop
from paceline.router.frontend.output.generation import Delivery, Generation
from paceline.router.frontend.output.reply import Reply
from paceline.router.frontend.speech.codec_client import CodecClient
from paceline.router.frontend.speech.prompt import SpeechPrompts, Undelay
from paceline.router.request import Request
from paceline.router.updates import Ending, TokenUpdate

_CACHED_VOICES = 64
_FIRST_CHUNK = 8  # Audio comes after so many frames, and then in longer chunks that repeat less.


class _VoiceKey(NamedTuple):
    tenant: int
    cache_salt: str
    clip_digest: bytes


class SpeechReply(Reply):
    """Its token is a row of ids, one for each codebook."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._codebooks = request.parameters.codebooks
        self.token_bytes *= self._codebooks

    def _add(self, update: TokenUpdate) -> None:
        self.length += len(update.tokens)
        self._unread.token_ids.extend(unpack(update.tokens, self._codebooks))
        self._unread.encoded_logprobs += update.logprobs
        if update.ending is Ending.ERROR:
            self.ending, self.error = update.ending, update.error
        elif update.ending is not None:
            is_cut = update.ending is Ending.LENGTH
            self._end(update.ending, FINISH_REASON_LENGTH if is_cut else FINISH_REASON_STOP)


class SpeechGeneration(Generation):
    """It can still fail after its last token, until all its audio has been made."""

    def __init__(self, replies: list[Reply], ticket: Ticket, delivery: Delivery) -> None:
        super().__init__(replies, ticket, delivery)
        self._owes_audio, self._cut_short = True, asyncio.Event()

    @property
    def settled(self) -> bool:
        return self.error is not None or (self.ended and not self._owes_audio)

    def fail(self, error: RequestError) -> None:
        super().fail(error)
        if self.error is error:
            self._cut_short.set()

    def close(self) -> None:
        self._ticket.close(self.error, owes_audio=self._owes_audio)

    def note_audio_made(self) -> None:
        self._owes_audio = False

    async def wait_for(self, decoding: Awaitable[bytes]) -> bytes:
        """Fails the request if the codec fails, and gives up if the request is cut short first."""
        audio, cut = asyncio.ensure_future(decoding), asyncio.create_task(self._cut_short.wait())
        try:
            await asyncio.wait([audio, cut], return_when=asyncio.FIRST_COMPLETED)
            if self.error and not audio.done():
                raise self.error
            return audio.result()
        except GenerationFailed as error:
            self.fail(error)
            raise
        finally:
            audio.cancel()
            cut.cancel()


class Speaker:
    """Turns a request for speech into a prompt, and its generation's rows into audio."""

    def __init__(self, launch: Launch, validator: Validator) -> None:
        self._prompts = SpeechPrompts(launch.model, validator)
        # With two processes, a new voice holds up nobody's audio. The encoder starts when needed.
        self._vocoder, self._encoder = CodecClient(launch, "decode"), CodecClient(launch, "encode")
        self._encoding = asyncio.Lock()
        self._ids = SpeechIds(launch.model.speech)
        self._voices: LRUCache[_VoiceKey, list[list[int]]] = LRUCache(_CACHED_VOICES)

    async def start(self) -> None:
        await self._vocoder.start()

    async def close(self) -> None:
        await self._vocoder.close()
        await self._encoder.close()

    async def tend(self, on_change: Callable[[bool], Awaitable[None]]) -> str:
        """No audio can be made without the vocoder, so its health is the server's."""
        return await self._vocoder.tend(on_change)

    async def accept(
        self, raw: SpeakRequest, tenant: int, fresh_seed: int, off_loop: OffLoop
    ) -> SpeechReply:
        options = await off_loop(lambda: self._prompts.check(raw, fresh_seed), raw.ByteSize())
        frames = await self._frames_of(raw, tenant)

        def prepare() -> SpeechReply:
            request = self._prompts.request(raw, options, frames)
            confine(request.parameters, tenant, offline=False)
            return SpeechReply(request)

        return await off_loop(prepare, raw.ByteSize())

    async def _frames_of(self, raw: SpeakRequest, tenant: int) -> Sequence[Sequence[int]]:
        if not (voice := raw.voice).clip:
            return [frame.codes for frame in voice.frames]
        key = _VoiceKey(tenant, raw.cache_salt, hashlib.sha256(voice.clip).digest())
        if key not in self._voices:
            async with self._encoding:
                if key not in self._voices:  # A request ahead of this one may have had the same.
                    self._voices[key] = await self._encode(voice.clip)
        return self._voices[key]

    async def _encode(self, clip: bytes) -> list[list[int]]:
        answer = await self._encoder.ask(CodecJob(clip=clip))
        if answer.failure:
            raise GenerationFailed(f"the server cannot encode clips: {answer.failure}")
        if answer.error:
            raise InvalidRequest(f"the voice's clip {answer.error}", "ref_audio")
        return self._ids.rows_of(answer.codes)

    async def pieces(
        self, generation: Generation, codes_only: bool
    ) -> AsyncIterator[SpeakResponse]:
        assert isinstance(generation, SpeechGeneration)
        undelay, frames, heard = Undelay(self._ids), list[list[int]](), 0
        response = SpeakResponse(seed=generation.request.options.seed, sample_rate=SAMPLE_RATE)
        response.system_fingerprint = generation.fingerprint
        async for (choice,) in generation.pieces():
            logprobs = list(choice.logprobs())
            for index, row in enumerate(self._ids.rows_of(choice.token_ids)):
                scores = logprobs[index * len(row) : (index + 1) * len(row)]
                response.rows.add(codes=row, logprobs=[each.logprob for each in scores])
                if frame := undelay.push(row):
                    frames.append(frame)
                    response.frames.add(codes=frame)
            yield response
            response = SpeakResponse()
            while not codes_only and heard < len(frames):
                end = heard + min(_FIRST_CHUNK + heard, LONGEST_CHUNK)
                if end + self._vocoder.context > len(frames) and not choice.finish_reason:
                    break
                yield SpeakResponse(
                    audio=await generation.wait_for(self._decode(frames, heard, end))
                )
                heard = end
            if choice.finish_reason:
                generation.note_audio_made()
                yield SpeakResponse(finish_reason=choice.finish_reason, usage=generation.usage())

    async def _decode(self, frames: list[list[int]], start: int, end: int) -> bytes:
        context = self._vocoder.context
        before, after = min(start, context), len(frames[end : end + context])
        codes = [code for frame in frames[start - before : end + after] for code in frame]
        return (await self._vocoder.ask(CodecJob(codes=codes, before=before, after=after))).audio
