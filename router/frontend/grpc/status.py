"""How both gRPC services name a request, and report its failure."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from paceline.proto.control_pb2 import RouterRole
from paceline.router import errors
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.ports import (
    RETRY_AFTER_SECONDS,
    WRONG_BEARER_KEY,
    bearer_key,
    tenant_of,
)
from paceline.router.frontend.request_log import request_id
from paceline.router.request import Caller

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


def code_of(error: errors.RequestError) -> grpc.StatusCode:
    return error.look_up(_CODES)


@asynccontextmanager
async def as_call(
    engine: Engine, role: RouterRole, context: Context, given_id: str = ""
) -> AsyncIterator[Caller]:
    """Refuses a wrong key. The trailers repeat the request's id."""
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    identifier = request_id(given_id or metadata.get("x-request-id", ""))
    trailers = [("x-request-id", identifier)]
    context.set_trailing_metadata(tuple(trailers))
    arrived = time.monotonic()
    try:
        if (tenant := tenant_of(role, bearer_key(metadata.get("authorization", "")))) is None:
            raise errors.WrongKey(WRONG_BEARER_KEY)
        yield Caller(identifier, arrived, tenant)
    except errors.RequestError as error:
        engine.record_refusal(identifier, arrived, error)
        if isinstance(error, errors.Overloaded | errors.NotReady):
            trailers.append(("retry-after", str(RETRY_AFTER_SECONDS)))
        await context.abort(code_of(error), str(error), tuple(trailers))
