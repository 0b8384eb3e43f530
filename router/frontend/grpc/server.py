"""The gRPC port: both services, health and reflection, behind the checks of every call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto.generated import vllm_engine_pb2_grpc

from paceline.common.errors import StartupError
from paceline.common.network import join_address
from paceline.proto import inference_pb2_grpc
from paceline.proto.control_pb2 import Limits, RouterRole, Serving
from paceline.router.errors import InvalidRequest, TooLarge, TooSlow, WrongKey
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.grpc.inference import Inference
from paceline.router.frontend.grpc.status import Context, as_call
from paceline.router.frontend.grpc.vllm import VllmEngine
from paceline.router.frontend.off_loop import SMALL_BYTES
from paceline.router.frontend.parsing import MAX_COMPOUNDS
from paceline.router.frontend.ports import (
    BODY_SECONDS,
    DEAF_SECONDS,
    HEAD_SECONDS,
    KEEP_ALIVE_SECONDS,
    MAX_HEAD_BYTES,
    MAX_REQUEST_BYTES,
    WRONG_BEARER_KEY,
    HeldBytes,
    Tally,
    bearer_key,
    listen,
    read_tls_files,
    resolve,
    tenant_of,
)

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LONGEST_VARINT = 10


class Intake(grpc.aio.ServerInterceptor):
    """gRPC would wait for ever for a message, and then parse it on the loop. This reads it."""

    def __init__(self, engine: Engine, role: RouterRole, tally: Tally | None) -> None:
        self._engine, self._role = engine, role
        self._held = HeldBytes(engine.off_loop.tidy_after, tally)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        metadata: dict[str, Any] = dict(handler_call_details.invocation_metadata)
        path, key = handler_call_details.method, bearer_key(metadata.get("authorization", ""))
        if path.startswith(_OPEN_METHODS):
            return await continuation(handler_call_details)
        if tenant_of(self._role, key) is None:
            return grpc.stream_stream_rpc_method_handler(self._refuse_key)
        handler = await continuation(handler_call_details)
        service, _, method = path[1:].partition("/")
        if handler is None or service not in SERVICES:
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


_VLLM_SERVICE = "vllm.grpc.engine.VllmEngine"
SERVICES = ("paceline.v1.Inference", _VLLM_SERVICE)
_OPEN_METHODS = (f"/{health.SERVICE_NAME}/", f"/{_VLLM_SERVICE}/HealthCheck")
_UNLIMITED = 2**31 - 1
# So that a connection that has filled the queue still hears refusals, and can send an Abort.
_SPARE_CALLS = 256
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Between these two, gRPC refuses at random.
    ("grpc.max_metadata_size", MAX_HEAD_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_HEAD_BYTES),
    ("grpc.server_handshake_timeout_ms", 1000 * HEAD_SECONDS),
    # With no call open. The goodbye is graceful, and clients connect again unasked.
    ("grpc.max_connection_idle_ms", 1000 * DEAF_SECONDS),
    # A call that is queued or prefilling has no message to send.
    ("grpc.keepalive_time_ms", 1000 * KEEP_ALIVE_SECONDS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_timeout_ms", 1000 * DEAF_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * DEAF_SECONDS),
    # Gateways ping idle connections, and by default the server would hang up on them.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.http2.max_ping_strikes", 0),
    # Python takes calls from gRPC one at a time. Past 1,000 that wait, or 30 seconds, gRPC would
    # cancel anyone's, unseen by us. The limit on each connection's calls bounds them instead.
    ("grpc.server.max_pending_requests", _UNLIMITED),
    ("grpc.server.max_pending_requests_hard_limit", _UNLIMITED),
    ("grpc.server_max_unrequested_time_in_server", _UNLIMITED),
    # Or ended calls would count towards that limit until Python frees them, and new ones be reset.
    ("grpc.http.overload_protection", 0),
]


def _calls_per_connection(limits: Limits) -> int:
    """More than can run and wait. HTTP/2 has the client hold the rest until there is room."""
    return min(limits.max_num_seqs + limits.max_waiting + _SPARE_CALLS, _UNLIMITED)


def _bind(server: grpc.aio.Server, role: RouterRole) -> str:
    # One address, or gRPC would be content with any of a name's that is free.
    bound = join_address(resolve(role.host).host, role.grpc_port)
    try:
        if role.tls_cert:
            credentials = grpc.ssl_server_credentials([read_tls_files(role)])
            port = server.add_secure_port(bound, credentials)
        else:
            port = server.add_insecure_port(bound)
    except RuntimeError as error:
        listen(role.host, role.grpc_port, "--grpc-port").close()  # says why, unlike gRPC
        raise StartupError(str(error)) from None
    return join_address(role.host, port)


class GrpcServer:
    """It binds its port when it is made, so that a taken one stops the start at once."""

    def __init__(self, engine: Engine, role: RouterRole, tally: Tally | None = None) -> None:
        self._core, checks = engine.core, [Intake(engine, role, tally)]
        options = [
            *_OPTIONS,
            ("grpc.max_concurrent_streams", _calls_per_connection(engine.limits)),
            # A second server would share the port in silence, unless it has been reserved.
            ("grpc.so_reuseport", 1 if role.frontend_processes else 0),
        ]
        server = self._server = grpc.aio.server(interceptors=checks, options=options)
        self._health = health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServicer_to_server(Inference(engine, role), server)
        vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(VllmEngine(engine, role), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        self._address = _bind(server, role)

    def add_address(self, serving: Serving) -> None:
        serving.grpc_address = self._address

    async def serve(self) -> None:
        await self.set_ready(self._core.ready)
        await self._server.start()
        await self._server.wait_for_termination()

    async def stop(self, grace_seconds: float) -> None:
        await self._server.stop(grace_seconds)

    async def set_ready(self, ready: bool) -> None:
        """The unnamed health service is for liveness; the named ones, for readiness.

        As in vLLM, the unnamed one goes too once the server is shutting down.
        """
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *SERVICES) if self._core.draining else SERVICES:
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)
