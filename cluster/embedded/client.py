"""Gives the commands that ask a model the same calls on their own cluster as on a server."""

import time
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Unpack

from paceline.cluster.client import PacelineError
from paceline.cluster.embedded.loop_thread import LoopThread
from paceline.cluster.requests import (
    Options,
    Prompt,
    SpeechOptions,
    make_request,
    make_speak_request,
)
from paceline.proto.inference_pb2 import GenerateResponse, ServerInfoResponse, SpeakResponse
from paceline.router.errors import RequestError
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.grpc.status import code_of
from paceline.router.frontend.output.response import response_of
from paceline.router.request import Caller


def caller_named(name: str) -> Caller:
    """The log knows a request by its name."""
    return Caller(name, time.monotonic(), tenant=0)


class OwnClient:
    """Has the methods of `Client` that `generate`, `chat` and `speak` call, and its errors."""

    def __init__(self, thread: LoopThread, engine: Engine) -> None:
        self._thread, self._engine = thread, engine

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[GenerateResponse]:
        request = make_request(prompt, options)

        async def pieces() -> AsyncGenerator[GenerateResponse]:
            with _as_the_clients():
                async with self._engine.serve(caller_named("reply"), request) as (generation,):
                    first = True
                    async for deltas in generation.pieces():
                        yield response_of(generation, deltas, first=first)
                        first = False

        return self._thread.stream(pieces())

    def speak(self, text: str, **options: Unpack[SpeechOptions]) -> Generator[SpeakResponse]:
        request = make_speak_request(text, options)

        async def pieces() -> AsyncGenerator[SpeakResponse]:
            with _as_the_clients():
                async with self._engine.serve(caller_named("speech"), request) as (generation,):
                    async for piece in self._engine.speaker.pieces(generation, request.codes_only):
                        yield piece

        return self._thread.stream(pieces())

    def server_info(self) -> ServerInfoResponse:
        return self._engine.info()


@contextmanager
def _as_the_clients() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise PacelineError(code_of(error), str(error)) from None
