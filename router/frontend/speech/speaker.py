"""What speech adds on either side of the engine: a voice's codes before, and audio after.

Invariant: chunks begin at fixed frames, so a reply's audio does not depend on how its rows arrived,
nor on whether it is streamed.

The output of a speech sequence, whose token is a row of ids.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from paceline.proto.control_pb2 import CodecJob, Launch
from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    SpeakRequest,
    SpeakResponse,
)
from paceline.proto.tokens import LONGEST_CHUNK, SAMPLE_RATE, SpeechIds, pack
from paceline.proto.wire_pb2 import Outcome
from paceline.router.core.scheduling.sequence import Kept
from paceline.router.errors import GenerationFailed, InvalidRequest
from paceline.router.frontend.input.text_request import confine
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.off_loop import OffLoop
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Reply
from paceline.router.frontend.speech.codec_client import CodecClient
from paceline.router.frontend.speech.prompt import SpeechPrompts, Undelay
from paceline.router.request import Request


class SpeechReply(Reply):
    needs_audio = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._codebooks = request.parameters.codebooks
        self.token_bytes *= self._codebooks

    def _commit(self, outcome: Outcome) -> Kept:
        """A step makes at most one row."""
        if outcome.error:
            self.error = GenerationFailed(outcome.error)
        if not outcome.tokens:
            return (), self.ended
        self.length += 1
        self._unread.token_ids.extend(outcome.tokens)
        self._unread.logprobs.extend(outcome.logprobs)
        if outcome.complete or self.length == self.request.options.max_tokens:
            self.finish_reason = FINISH_REASON_STOP if outcome.complete else FINISH_REASON_LENGTH
            self._unread.finish_reason = self.finish_reason
        return pack(outcome.tokens, self._codebooks), self.ended


_CACHED_VOICES = 64
_FIRST_CHUNK = 8  # in frames: soon at first, then longer, with little repeated context


class Speaker:
    """Turns a request for speech into a generation, and that generation's rows into audio."""

    def __init__(self, launch: Launch, validator: Validator) -> None:
        self._most_unread = launch.limits.max_unread_bytes
        self._prompts = SpeechPrompts(launch.model, validator)
        # Apart, so that a new voice holds up nobody's audio. The encoder starts when first needed.
        self._vocoder, self._encoder = CodecClient(launch, "decode"), CodecClient(launch, "encode")
        self._encoding = asyncio.Lock()
        self._ids = SpeechIds(launch.model.speech)
        self._voices: OrderedDict[tuple[int, str, bytes], list[list[int]]] = OrderedDict()

    async def start(self) -> None:
        await self._vocoder.start()

    async def tend(self, on_change: Callable[[bool], Awaitable[None]]) -> str:
        """No audio can be made without the vocoder, so its health is the server's."""
        return await self._vocoder.tend(on_change)

    async def accept(self, raw: SpeakRequest, tenant: int, off_loop: OffLoop) -> Generation:
        options = await off_loop(lambda: self._prompts.check(raw), raw.ByteSize())
        frames = await self._frames_of(raw, tenant)

        def prepare() -> Generation:
            request = self._prompts.request(raw, options, frames)
            confine(request.parameters, tenant, offline=False)
            return Generation([SpeechReply(request)], self._most_unread)

        return await off_loop(prepare, raw.ByteSize())

    async def _frames_of(self, raw: SpeakRequest, tenant: int) -> Sequence[Sequence[int]]:
        if not (voice := raw.voice).clip:
            return [frame.codes for frame in voice.frames]
        key = tenant, raw.cache_salt, hashlib.sha256(voice.clip).digest()
        if key not in self._voices:
            async with self._encoding:
                if key not in self._voices:  # a request ahead of this one may have had the same
                    self._voices[key] = await self._encode(voice.clip)
            if len(self._voices) > _CACHED_VOICES:
                self._voices.popitem(last=False)
        self._voices.move_to_end(key)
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
        undelay, frames, heard = Undelay(self._ids), list[list[int]](), 0
        response = SpeakResponse(seed=generation.request.options.seed, sample_rate=SAMPLE_RATE)
        response.system_fingerprint = generation.fingerprint
        async for (delta,) in generation.pieces():
            choice = delta.tokens
            for index, row in enumerate(self._ids.rows_of(choice.token_ids)):
                scores = choice.logprobs[index * len(row) : (index + 1) * len(row)]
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
                yield SpeakResponse(audio=await _for(generation, self._decode(frames, heard, end)))
                heard = end
            if choice.finish_reason:
                generation.owes_audio = False
                yield SpeakResponse(finish_reason=choice.finish_reason, usage=generation.usage())

    async def _decode(self, frames: list[list[int]], start: int, end: int) -> bytes:
        context = self._vocoder.context
        before, after = min(start, context), len(frames[end : end + context])
        codes = [code for frame in frames[start - before : end + after] for code in frame]
        return (await self._vocoder.ask(CodecJob(codes=codes, before=before, after=after))).audio


async def _for(generation: Generation, decoding: Awaitable[bytes]) -> bytes:
    """Fails the request if the codec fails, and gives up if the request is cut short first."""
    audio, cut = asyncio.ensure_future(decoding), asyncio.create_task(generation.cut_short.wait())
    try:
        await asyncio.wait([audio, cut], return_when=asyncio.FIRST_COMPLETED)
        if generation.error and not audio.done():
            raise generation.error
        return audio.result()
    except GenerationFailed as error:
        generation.fail(error)
        raise
    finally:
        audio.cancel()
        cut.cancel()
