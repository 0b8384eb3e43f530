"""Serves paceline.v1.Inference. A client's cancellation or deadline cancels its handler."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from paceline.proto import inference_pb2_grpc
from paceline.proto.control_pb2 import RouterRole
from paceline.proto.inference_pb2 import (
    GenerateRequest,
    GenerateResponse,
    ServerInfoRequest,
    ServerInfoResponse,
    SpeakRequest,
    VerifyRequest,
    VerifyResponse,
)
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.grpc.status import Context, as_call
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.response import response_of


class Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, engine: Engine, role: RouterRole) -> None:
        self._engine, self._role = engine, role

    async def Generate(self, request: GenerateRequest, context: Context) -> GenerateResponse:
        async with self._serve(request, context, whole=True) as generation:
            return response_of(generation, await generation.whole(), first=True)

    async def GenerateStream(  # type: ignore[override]
        self, request: GenerateRequest, context: Context
    ) -> None:
        async with self._serve(request, context) as generation:
            first = True
            async for deltas in generation.pieces():
                await context.write(response_of(generation, deltas, first=first))
                first = False

    async def Speak(self, request: SpeakRequest, context: Context) -> None:  # type: ignore[override]
        async with self._serve(request, context) as generation:
            async for piece in self._engine.speaker.pieces(generation, request.codes_only):
                await context.write(piece)

    async def Verify(self, request: VerifyRequest, context: Context) -> VerifyResponse:
        async with as_call(self._engine, self._role, context) as caller:
            return await self._engine.verify(caller, request)

    async def ServerInfo(self, request: ServerInfoRequest, context: Context) -> ServerInfoResponse:
        await self._engine.core.refresh()
        return self._engine.info()

    @asynccontextmanager
    async def _serve(
        self, request: GenerateRequest | SpeakRequest, context: Context, *, whole: bool = False
    ) -> AsyncIterator[Generation]:
        async with (
            as_call(self._engine, self._role, context) as caller,
            self._engine.serve(caller, request, whole=whole) as (generation,),
        ):
            yield generation
