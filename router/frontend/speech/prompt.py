"""Checks a request for speech, and writes its prompt in Higgs' format.

The delay pattern: codebook c of a frame comes c rows late.
"""

import re
from collections import deque
from collections.abc import Sequence

from paceline.common.errors import StartupError
from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import GenerateRequest, SpeakRequest
from paceline.proto.tokens import SpeechIds, pack
from paceline.proto.wire_pb2 import SamplingParameters
from paceline.router.errors import InvalidRequest, check_count
from paceline.router.frontend.input.sampling import normalise_options
from paceline.router.frontend.input.validation import Validator
from paceline.router.request import Request


def delayed(frames: Sequence[Sequence[int]], ids: SpeechIds) -> list[list[int]]:
    def code(time: int, book: int) -> int:
        return ids.boc if time < 0 else frames[time][book] if time < len(frames) else ids.eoc

    books = range(ids.codebooks)
    return [[code(row - b, b) for b in books] for row in range(len(frames) + len(books) - 1)]


class Undelay:
    def __init__(self, ids: SpeechIds) -> None:
        self._ids, self._rows = ids, deque[Sequence[int]](maxlen=ids.codebooks)

    def push(self, row: Sequence[int]) -> list[int] | None:
        """The frame that this row completes. One with a BOC or an EOC is dropped."""
        self._rows.append(row)
        frame = [each[book] for book, each in enumerate(self._rows)]
        return frame if len(frame) == self._ids.codebooks and max(frame) < self._ids.boc else None


MAX_VOICE_FRAMES = 2048
_DEFAULT_MAX_TOKENS = 2048
_SHARED_FIELDS = {"max_tokens", "temperature", "top_k", "top_p", "seed", "cache_salt"}
_TAG = re.compile(r"(<\|\w+:[\w -]+\|>)")


class SpeechPrompts:
    def __init__(self, model: Model, validator: Validator) -> None:
        self._model, self._validator, self._ids = model, validator, SpeechIds(model.speech)
        self._markers: dict[str, int] = {}
        for name in ("tts", "ref_text", "ref_audio", "text", "audio"):
            if (token := validator.tokenizer.added_id(f"<|{name}|>")) is None:
                raise StartupError(f"the tokenizer lacks <|{name}|>, which speech needs")
            self._markers[name] = token

    def check(self, raw: SpeakRequest, fresh_seed: int) -> GenerateRequest:
        """All that can be refused before a clip is encoded. Returns the request's options."""
        voice = raw.voice
        if not raw.text.strip():
            raise InvalidRequest("the text is empty", "input")
        self._validator.lengths.check_prompt(raw.text + voice.transcript)
        if voice.clip and voice.frames:
            raise InvalidRequest("a voice has a clip or frames, not both", "voice")
        if raw.HasField("voice") and not (voice.clip or voice.frames):
            raise InvalidRequest("a voice needs a clip or frames, and its own are empty", "voice")
        check_count("ref_codes", voice.frames, MAX_VOICE_FRAMES)
        books, boc = self._ids.codebooks, self._ids.boc
        if any(len(each.codes) != books or max(each.codes) >= boc for each in voice.frames):
            raise InvalidRequest(
                f"each of a voice's frames needs {books} codes below {boc}", "ref_codes"
            )
        given = {f.name: value for f, value in raw.ListFields() if f.name in _SHARED_FIELDS}
        asked = GenerateRequest(**given, logprobs=0 if raw.logprobs else None)
        return normalise_options(asked, self._model, {"seed": fresh_seed})

    def request(
        self, raw: SpeakRequest, options: GenerateRequest, frames: Sequence[Sequence[int]]
    ) -> Request:
        """A voice's codes are the prompt's own tokens, so the prefix cache tells voices apart."""
        ids = self._section("tts")
        if raw.voice.transcript:
            ids += self._section("ref_text", raw.voice.transcript)
        if frames:
            ids += self._section("ref_audio") + self._ids.of_codes(delayed(frames, self._ids))
        ids += self._section("text", raw.text) + self._section("audio")
        prompt = pack(ids, self._ids.codebooks)
        room = self._validator.lengths.fit_reply(options, len(prompt))
        options.max_tokens = options.max_tokens or min(room, _DEFAULT_MAX_TOKENS)
        options.top_k = min(raw.top_k, self._ids.codes)
        parameters = SamplingParameters(
            options=options, prompt_length=len(prompt), codebooks=self._ids.codebooks
        )
        return Request(prompt, parameters)

    def _section(self, marker: str, text: str = "") -> list[int]:
        tokenizer, tokens, plain = self._validator.tokenizer, [], ""
        encoder = self._validator.chats.encoder
        for piece in _TAG.split(text):
            if _TAG.fullmatch(piece) and (tag := tokenizer.added_id(piece)) is not None:
                tokens += [*encoder.encode(encoder.escape(plain)), tag]
                plain = ""
            else:
                plain += piece
        tokens += encoder.encode(encoder.escape(plain))
        # Only if the tokenizer does not count a marker as special.
        if not {*self._markers.values()}.isdisjoint(tokens):
            raise InvalidRequest("the text spells one of the prompt's own markers", "input")
        self._validator.check_ids("the text", tokens)
        return self._ids.of_text([self._markers[marker], *tokens])
