"""The gRPC port: both services, with the standard health and reflection."""

import os
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto.generated import vllm_engine_pb2_grpc

from paceline.proto import inference_pb2_grpc
from paceline.proto.control_pb2 import Limits, RouterRole, Serving
from paceline.proto.system.errors import StartupError
from paceline.proto.system.network import join_address
from paceline.router.api.access import (
    DEAF_SECONDS,
    HEAD_SECONDS,
    KEEP_ALIVE_SECONDS,
    MAX_HEAD_BYTES,
    MAX_REQUEST_BYTES,
    read_tls_files,
)
from paceline.router.api.addresses import UNIX, listen, private_path, resolve
from paceline.router.api.grpc_api import Inference
from paceline.router.api.grpc_intake import Intake
from paceline.router.api.vllm_api import VllmEngine
from paceline.router.engine.engine import Engine

SERVICES = ("paceline.v1.Inference", "vllm.grpc.engine.VllmEngine")
_OPEN_METHODS = (f"/{health.SERVICE_NAME}/", f"/{SERVICES[1]}/HealthCheck")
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
    # Or a second server would share the port in silence.
    ("grpc.so_reuseport", 0),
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
    bound = join_address(resolve(role.host)[1], role.grpc_port)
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


def _bind_privately(server: grpc.aio.Server, role: RouterRole) -> str:
    address = UNIX + quote(os.fsencode(private_path(role, "grpc")))  # gRPC reads it as a URI
    server.add_insecure_port(address)
    return address


class GrpcServer:
    """It binds its port when it is made, so that a taken one stops the start at once."""

    def __init__(self, engine: Engine, role: RouterRole) -> None:
        self._state, checks = engine.state, [Intake(engine, role, SERVICES, _OPEN_METHODS)]
        options = [*_OPTIONS, ("grpc.max_concurrent_streams", _calls_per_connection(engine.limits))]
        server = self._server = grpc.aio.server(interceptors=checks, options=options)
        self._health = health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServicer_to_server(Inference(engine, role), server)
        vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(VllmEngine(engine, role), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        self._address = (_bind_privately if role.private else _bind)(server, role)

    def add_address(self, serving: Serving) -> None:
        serving.grpc_address = self._address

    async def serve(self) -> None:
        await self.set_ready(False)
        await self._server.start()
        await self._server.wait_for_termination()

    async def stop(self, grace_seconds: float) -> None:
        await self._server.stop(grace_seconds)

    async def set_ready(self, ready: bool) -> None:
        """The unnamed health service is for liveness; the named ones, for readiness.

        As in vLLM, the unnamed one goes too once the server is shutting down.
        """
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *SERVICES) if self._state.draining else SERVICES:
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)
