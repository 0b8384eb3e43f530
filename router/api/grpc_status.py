"""How both gRPC services name a request, and report its failure."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from paceline.router.api.access import RETRY_AFTER_SECONDS
from paceline.router.core import errors
from paceline.router.engine.engine import Engine
from paceline.router.engine.request_log import request_id

Context = grpc.aio.ServicerContext[Any, Any]

_CODES: dict[type, grpc.StatusCode] = {
    errors.WrongKey: grpc.StatusCode.UNAUTHENTICATED,
    errors.TooSlow: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.NotReady: grpc.StatusCode.UNAVAILABLE,
    errors.DeadEnd: grpc.StatusCode.FAILED_PRECONDITION,
    errors.TooMuchUnread: grpc.StatusCode.OUT_OF_RANGE,
    errors.GenerationFailed: grpc.StatusCode.INTERNAL,
}


@asynccontextmanager
async def as_call(engine: Engine, context: Context, given_id: str = "") -> AsyncIterator[str]:
    """Yields the request's id, which the trailers repeat."""
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    identifier = request_id(given_id or metadata.get("x-request-id", ""))
    trailers = [("x-request-id", identifier)]
    context.set_trailing_metadata(tuple(trailers))
    arrived = time.monotonic()
    try:
        yield identifier
    except errors.RequestError as error:
        engine.record_refusal(identifier, arrived, error)
        if isinstance(error, errors.Overloaded | errors.NotReady):
            trailers.append(("retry-after", str(RETRY_AFTER_SECONDS)))
        await context.abort(error.look_up(_CODES), str(error), tuple(trailers))
