"""/v1/audio/speech: a whole file, a stream of its bytes, or events."""

import base64
from collections.abc import AsyncIterator
from typing import Literal

from pydantic import AliasChoices, Field

from paceline.common.audio import MEDIA_TYPES, audio_file, wav_header
from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH, SpeakRequest, SpeakResponse
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import Items, Named
from paceline.router.frontend.apis.shared.framing import DONE, as_events
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.exchange import Exchange
from paceline.router.frontend.parsing import set_field

# The SDK insists on a voice. These all mean the one that the model chooses.
_STOCK_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"


class SpeechBody(Named):
    input: str
    voice: str = ""
    response_format: Literal["wav", "pcm", "flac", "mp3"] | None = None
    stream: bool = False
    stream_format: Literal["audio", "sse"] | None = None
    speed: float = 1
    max_tokens: int | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_new_tokens")
    )
    temperature: float | None = None
    top_k: int = 0
    top_p: float | None = None
    seed: int | None = None
    cache_salt: str = ""
    ref_audio: str | None = None
    ref_codes: Items[Items[int]] | None = None
    ref_text: str = ""


def _request(body: SpeechBody) -> SpeakRequest:
    if body.speed != 1:
        raise InvalidRequest("speed is not supported", "speed")
    if body.voice and body.voice not in _STOCK_VOICES.split():
        message = (
            "there are no named voices; use 'default', and ref_audio or ref_codes to choose one"
        )
        raise InvalidRequest(message, "voice")
    request = SpeakRequest(text=body.input, cache_salt=body.cache_salt)
    for name in ("max_tokens", "temperature", "top_p", "seed"):
        set_field(request, name, getattr(body, name))
    set_field(request, "top_k", 0 if body.top_k == -1 else body.top_k)
    if body.ref_text:
        request.voice.transcript = body.ref_text
    if body.ref_codes is not None:
        set_field(request, "voice", {"frames": [{"codes": each} for each in body.ref_codes]})
    if body.ref_audio is not None:
        text = body.ref_audio.partition(",")[2] if body.ref_audio[:5] == "data:" else body.ref_audio
        try:
            request.voice.clip = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            message = (
                "ref_audio must be base64 or a data: URL; paths and other URLs are never opened"
            )
            raise InvalidRequest(message, "ref_audio") from None
    return request


def _reason(last: SpeakResponse) -> str:
    return "length" if last.finish_reason == FINISH_REASON_LENGTH else "stop"


async def answer(engine: Engine, exchange: Exchange, body: SpeechBody) -> None:
    streams = body.stream or body.stream_format is not None
    kind = body.response_format or ("wav" if streams else "mp3")
    if streams and kind not in ("wav", "pcm"):
        raise InvalidRequest(f"only wav and pcm can be streamed, not {kind}", "response_format")
    request = await engine.off_loop(lambda: _request(body), len(exchange.body))
    async with engine.serve(exchange.caller, request) as (generation,):
        exchange.reply_headers["x-seed"] = str(generation.request.options.seed)
        exchange.reply_headers["x-system-fingerprint"] = generation.fingerprint
        pieces = engine.speaker.pieces(generation, codes_only=False)
        header = wav_header() if kind == "wav" else b""
        if body.stream_format == "sse":
            exchange.expect_events()
            await _send_events(exchange, pieces, header)
            return
        exchange.reply_headers["content-type"] = MEDIA_TYPES[kind]
        if streams:
            await exchange.stream(header)
            async for piece in pieces:
                if piece.audio:
                    await exchange.stream(piece.audio)
            await exchange.end()
            return
        *sound, last = [piece async for piece in pieces if not piece.rows]
        exchange.reply_headers["x-finish-reason"] = _reason(last)
        samples = b"".join(piece.audio for piece in sound)
        await exchange.answer(
            await engine.off_loop(lambda: audio_file(samples, kind), len(samples))
        )


async def _send_events(
    exchange: Exchange, pieces: AsyncIterator[SpeakResponse], header: bytes
) -> None:
    async def send(audio: bytes) -> None:
        event = {"type": "speech.audio.delta", "audio": base64.b64encode(audio).decode()}
        await exchange.stream(as_events([event]))

    async for piece in pieces:
        if piece.audio:
            await send(header + piece.audio)
            header = b""
    if header:  # a reply too short for a frame is still a file
        await send(header)
    read, made = piece.usage.prompt_tokens, piece.usage.completion_tokens
    usage = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
    done = {"type": "speech.audio.done", "usage": usage, "finish_reason": _reason(piece)}
    await exchange.stream(as_events([done]))
    await exchange.end(DONE)
