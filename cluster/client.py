"""A small typed client for paceline.v1, sync and async."""

import re
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

import grpc

from paceline.cluster.requests import (
    Options,
    Prompt,
    SpeechOptions,
    make_request,
    make_speak_request,
    make_verify_request,
)
from paceline.proto.inference_pb2 import (
    GenerateResponse,
    ServerInfoRequest,
    ServerInfoResponse,
    SpeakResponse,
    VerifyResponse,
)
from paceline.proto.inference_pb2_grpc import InferenceStub

__all__ = ["AsyncClient", "Client", "Options", "PacelineError", "Prompt", "SpeechOptions"]

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]
_SPEAKS_HTTP_1 = re.compile("Expected SETTINGS frame|http1.x server|missing selected ALPN")


class PacelineError(Exception):
    """The server refused or failed a request, or could not be reached."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Client:
    """Calls a server's gRPC port.

    `tls` is True to trust the usual authorities, or holds the PEM certificates to trust instead. A
    method's `timeout` is a deadline in seconds, after which the server stops generating.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | bytes = False,
    ) -> None:
        self._channel = (
            grpc.secure_channel(address, _credentials(tls), _CHANNEL_OPTIONS)
            if tls
            else grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        self._stub, self._key = InferenceStub(self._channel), _key(api_key)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        with _plain_errors():
            return self._stub.Generate(
                make_request(prompt, options), timeout=timeout, metadata=self._key
            )

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerateResponse]:
        """Closing the generator early cancels the request."""
        request = make_request(prompt, options)
        return _relay(
            lambda: self._stub.GenerateStream(request, timeout=timeout, metadata=self._key)
        )

    def speak(
        self, text: str, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> Generator[SpeakResponse]:
        request = make_speak_request(text, options)
        return _relay(lambda: self._stub.Speak(request, timeout=timeout, metadata=self._key))

    def verify(
        self,
        prompt: Prompt,
        token_ids: Sequence[int],
        *,
        system_fingerprint: str = "",
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> VerifyResponse:
        """Asks whether `generate` would give these tokens."""
        request = make_verify_request(prompt, token_ids, system_fingerprint, options)
        with _plain_errors():
            return self._stub.Verify(request, timeout=timeout, metadata=self._key)

    def server_info(self, *, timeout: float | None = None) -> ServerInfoResponse:
        with _plain_errors():
            return self._stub.ServerInfo(ServerInfoRequest(), timeout=timeout, metadata=self._key)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """Has the methods of `Client`, for asyncio. Create it inside the loop that uses it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | bytes = False,
    ) -> None:
        self._channel = (
            grpc.aio.secure_channel(address, _credentials(tls), _CHANNEL_OPTIONS)
            if tls
            else grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        self._stub, self._key = InferenceStub(self._channel), _key(api_key)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        with _plain_errors():
            return await self._stub.Generate(
                make_request(prompt, options), timeout=timeout, metadata=self._key
            )

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse]:
        request, send = make_request(prompt, options), self._stub.GenerateStream
        return _relay_async(lambda: send(request, timeout=timeout, metadata=self._key))

    def speak(
        self, text: str, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> AsyncGenerator[SpeakResponse]:
        request = make_speak_request(text, options)
        return _relay_async(lambda: self._stub.Speak(request, timeout=timeout, metadata=self._key))

    async def verify(
        self,
        prompt: Prompt,
        token_ids: Sequence[int],
        *,
        system_fingerprint: str = "",
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> VerifyResponse:
        request = make_verify_request(prompt, token_ids, system_fingerprint, options)
        with _plain_errors():
            return await self._stub.Verify(request, timeout=timeout, metadata=self._key)

    async def server_info(self, *, timeout: float | None = None) -> ServerInfoResponse:
        with _plain_errors():
            return await self._stub.ServerInfo(
                ServerInfoRequest(), timeout=timeout, metadata=self._key
            )

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        message = error.details() or error.code().name
        if error.code() == grpc.StatusCode.UNAVAILABLE and _SPEAKS_HTTP_1.search(message):
            message = (
                "that port does not speak gRPC, and may be the server's HTTP port; "
                f"the address must have its --grpc-port, as in {DEFAULT_ADDRESS}"
            )
        elif error.code() == grpc.StatusCode.UNAVAILABLE:
            message = f"the server is not available: {message}"
        raise PacelineError(error.code(), message) from None


def _relay(start: Callable[[], Any]) -> Generator[Any]:
    call = start()
    try:
        with _plain_errors():
            yield from call
    finally:
        call.cancel()


async def _relay_async(start: Callable[[], Any]) -> AsyncGenerator[Any]:
    call = start()
    try:
        with _plain_errors():
            async for piece in call:
                yield piece
    finally:
        call.cancel()


def _credentials(tls: bool | bytes) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(tls if isinstance(tls, bytes) else None)


def _key(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()
