"""What stands before every gRPC method: the key, and limits on the request's message."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from paceline.proto.control_pb2 import RouterRole
from paceline.router.api.access import (
    BODY_SECONDS,
    MAX_REQUEST_BYTES,
    WRONG_BEARER_KEY,
    bearer_key,
    tenant_of,
)
from paceline.router.api.grpc_status import Context, as_call
from paceline.router.api.held_bytes import HeldBytes
from paceline.router.core.errors import InvalidRequest, TooLarge, TooSlow, WrongKey
from paceline.router.core.json_input import MAX_COMPOUNDS
from paceline.router.core.off_loop import SMALL_BYTES
from paceline.router.engine.engine import Engine

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LONGEST_VARINT = 10


class Intake(grpc.aio.ServerInterceptor):
    """gRPC would wait for ever for a message, and then parse it on the loop. This reads it."""

    def __init__(
        self, engine: Engine, role: RouterRole, services: tuple[str, ...], keyless: tuple[str, ...]
    ) -> None:
        self._engine, self._role = engine, role
        self._services, self._keyless = services, keyless
        self._held = HeldBytes(released=engine.off_loop.tidy_after)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        metadata: dict[str, Any] = dict(handler_call_details.invocation_metadata)
        path, key = handler_call_details.method, bearer_key(metadata.get("authorization", ""))
        if path.startswith(self._keyless):
            return await continuation(handler_call_details)
        if tenant_of(self._role, key) is None:
            return grpc.stream_stream_rpc_method_handler(self._refuse_key)
        handler = await continuation(handler_call_details)
        service, _, method = path[1:].partition("/")
        if handler is None or service not in self._services:
            return handler
        kind = descriptor_pool.Default().FindMethodByName(f"{service}.{method}").input_type

        async def handle(messages: AsyncIterator[bytes], context: Context) -> Any:
            with self._held.share() as hold:
                async with as_call(self._engine, self._role, context):
                    hold(len(data := await _receive(messages)))
                    parse = partial(_parse, data, kind, handler.request_deserializer)
                    small = len(data) <= SMALL_BYTES
                    request = parse() if small else await self._engine.off_loop(parse, len(data))
                return await (handler.unary_stream or handler.unary_unary)(request, context)

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(handle, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(handle, None, handler.response_serializer)

    async def _refuse_key(self, _: object, context: Context) -> None:
        async with as_call(self._engine, self._role, context):
            raise WrongKey(WRONG_BEARER_KEY)


async def _receive(messages: AsyncIterator[bytes]) -> bytes:
    try:
        async with asyncio.timeout(BODY_SECONDS):
            return await anext(messages)
    except TimeoutError:
        raise TooSlow(f"the message took over {BODY_SECONDS} seconds") from None
    except StopAsyncIteration:  # gRPC has answered an oversized one itself, and does not say so
        raise InvalidRequest(f"the message is missing, or over {MAX_REQUEST_BYTES} bytes") from None


def _parse(data: bytes, kind: Descriptor, deserialise: Callable[[bytes], Any]) -> Any:
    try:
        if len(data) > 2 * MAX_COMPOUNDS:  # a field has two bytes at least
            _count_fields(memoryview(data), kind, 0)
        return deserialise(data)
    except (DecodeError, LookupError, RecursionError):
        raise InvalidRequest(f"the message is not a valid {kind.full_name}") from None


def _count_fields(data: memoryview, kind: Descriptor, count: int) -> int:
    """Without building them: two bytes can make a message of a hundred. Packed numbers are one."""
    at = 0
    while at < len(data):
        if (count := count + 1) > MAX_COMPOUNDS:
            raise TooLarge(f"the message has over {MAX_COMPOUNDS} fields")
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 == _LENGTH_PREFIXED:
            length, at = _varint(data, at)
            field = kind.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field and field.type == FieldDescriptor.TYPE_MESSAGE and field.message_type:
                count = _count_fields(data[at : at + length], field.message_type, count)
            at += length
        else:
            at += _FIXED_BYTES[tag & 7]
    return count


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index in range(_LONGEST_VARINT):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
