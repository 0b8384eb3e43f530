"""OpenAI's routes, and vLLM's beside them, over the same engine as gRPC."""

import asyncio
import time
from collections.abc import Awaitable
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic_core import to_json

from paceline.common.files import special_token_texts
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.frontend.apis import verify
from paceline.router.frontend.apis.openai import bodies, speech
from paceline.router.frontend.apis.openai.chunks import ChunkStream
from paceline.router.frontend.apis.openai.replies import (
    ChatDialect,
    CompletionDialect,
    Dialect,
    prompt_logprobs,
    totals,
)
from paceline.router.frontend.apis.shared import translation
from paceline.router.frontend.apis.shared.bodies import ChatBody, Sampled, StreamOptions
from paceline.router.frontend.apis.shared.framing import OpenAiFraming
from paceline.router.frontend.apis.shared.reading import read_body
from paceline.router.frontend.apis.shared.replies import (
    Json,
    check_repeats,
    reply_bytes,
    template_date,
    to_long_json,
)
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.exchange import Exchange, Handler


class OpenAiApi:
    """Completions, chats and speech, and the routes that describe the model."""

    framing = OpenAiFraming()

    def __init__(self, engine: Engine) -> None:
        self._engine, self._tokenizer = engine, engine.validator.tokenizer
        self._started = int(time.time())
        self._special_tokens = special_token_texts(Path(engine.model.folder))

    def routes(self) -> list[tuple[str, str, Handler]]:
        return [
            ("POST", "/v1/chat/completions", self._chat),
            ("POST", "/v1/completions", self._complete),
            ("POST", "/v1/audio/speech", self._speak),
            ("POST", "/v1/verify", partial(verify.answer, self._engine)),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{model:path}", self._model),
            ("POST", "/tokenize", self._tokenize),
            ("POST", "/detokenize", self._detokenize),
            ("GET", "/tokenizer_info", self._tokenizer_info),
            ("GET", "/version", self._version),
        ]

    async def _chat(self, exchange: Exchange) -> None:
        body = await read_body(self._engine, ChatBody, exchange)
        translate = partial(translation.chat_request, body)
        request = await self._engine.off_loop.unless_small(translate, len(exchange.body))
        await self._generate(exchange, body, [request], ChatDialect(body, self._tokenizer))

    async def _complete(self, exchange: Exchange) -> None:
        body = await read_body(self._engine, bodies.CompletionBody, exchange)
        tokenizer = self._tokenizer

        def translate() -> list[GenerateRequest]:
            requests = bodies.completion_requests(body, self._engine.validator)
            if body.echo:
                bodies.check_echoes(requests, tokenizer, self._engine.limits.max_unread_bytes)
            return requests

        off_loop = self._engine.off_loop
        # A few bytes can hold a thousand prompts, each of which becomes a request.
        run = off_loop if body.is_batch else off_loop.unless_small
        requests = await run(translate, len(exchange.body))
        await self._generate(exchange, body, requests, CompletionDialect(body, tokenizer))

    async def _generate(
        self,
        exchange: Exchange,
        body: Sampled,
        requests: list[GenerateRequest],
        dialect: Dialect,
    ) -> None:
        engine = self._engine
        check = partial(check_repeats, body, most=engine.limits.max_unread_bytes)
        if engine.model.force_include_usage:
            body.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        serving = engine.serve(exchange.caller, *requests, check=check, whole=not body.stream)
        async with serving as generations:
            head: Json = {
                "id": f"{dialect.id_prefix}-{exchange.id}",
                "object": dialect.chunk_object if body.stream else dialect.whole_object,
                "created": int(time.time()),
                "model": self._engine.model.name,
                "seed": generations[0].request.options.seed,
                "system_fingerprint": generations[0].fingerprint,
                **template_date(generations[0]),
            }
            first = {**head}
            if body.return_token_ids and isinstance(body, ChatBody):
                first["prompt_token_ids"] = list(generations[0].request.prompt)
            if body.stream:
                stream = ChunkStream(exchange, body, generations, dialect, first, head)
                await stream.begin()
                await _all([stream.relay(at, engine.off_loop) for at in range(len(generations))])
                await stream.end()
                return
            wholes = await _all([generation.whole() for generation in generations])

            def render() -> bytes:
                first["system_fingerprint"] = generations[0].fingerprint
                choices = (
                    dialect.choice(generations[at], delta, at * len(deltas) + delta.index, True)
                    for at, deltas in enumerate(wholes)
                    for delta in deltas
                )
                if body.prompt_logprobs is not None and isinstance(body, ChatBody):
                    first["prompt_logprobs"] = prompt_logprobs(
                        body, generations[0], self._tokenizer
                    )
                return to_long_json({**first, "choices": choices, **totals(body, generations)})

            size = reply_bytes(body, generations)
            await exchange.answer(await engine.off_loop.unless_small(render, size))

    async def _speak(self, exchange: Exchange) -> None:
        body = await read_body(self._engine, speech.SpeechBody, exchange)
        await speech.answer(self._engine, exchange, body)

    async def _version(self, exchange: Exchange) -> None:
        await self._engine.core.refresh()
        model, fingerprint = self._engine.model, self._engine.core.fingerprint or None
        named = {"model": model.name, "system_fingerprint": fingerprint}
        await exchange.answer(self._engine.core.build | named)

    async def _models(self, exchange: Exchange) -> None:
        names = self._engine.model.name, *self._engine.model.other_names
        await exchange.answer({"object": "list", "data": list(map(self._card, names))})

    async def _model(self, exchange: Exchange) -> None:
        self._engine.check_model(name := exchange.path["model"])
        await exchange.answer(self._card(name or self._engine.model.name))

    async def _tokenize(self, exchange: Exchange) -> None:
        body = await read_body(self._engine, bodies.TokenizeBody, exchange)
        validator = self._engine.validator

        def tokenize() -> bytes:
            if body.messages:
                tokens = translation.chat_tokens(body, validator)
            else:
                validator.lengths.check_text(len(body.prompt.encode()))
                tokens = self._tokenizer.encode(body.prompt, add_bos=body.add_special_tokens)
            spelled = (
                list(map(self._tokenizer.spelling, tokens)) if body.return_token_strs else None
            )
            lengths = {"count": len(tokens), "max_model_len": validator.max_length}
            return to_long_json({**lengths, "tokens": tokens, "token_strs": spelled})

        await exchange.answer(await self._engine.off_loop(tokenize, len(exchange.body)))

    async def _detokenize(self, exchange: Exchange) -> None:
        body = await read_body(self._engine, bodies.DetokenizeBody, exchange)

        def detokenize() -> bytes:
            self._engine.validator.check_ids("tokens", body.tokens)
            self._engine.validator.lengths.check_text(
                bodies.text_bytes(body.tokens, self._tokenizer)
            )
            return to_json({"prompt": self._tokenizer.decode_long(body.tokens)})

        await exchange.answer(await self._engine.off_loop(detokenize, len(exchange.body)))

    async def _tokenizer_info(self, exchange: Exchange) -> None:
        template = self._engine.validator.chats.template.source or None
        await exchange.answer({**self._special_tokens, "chat_template": template})

    def _card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "paceline",
            "max_model_len": self._engine.validator.max_length,
        }


T = TypeVar("T")


async def _all(jobs: list[Awaitable[T]]) -> list[T]:
    """The first failure cancels the rest."""
    if len(jobs) == 1:
        return [await jobs[0]]
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
