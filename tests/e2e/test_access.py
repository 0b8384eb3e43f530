"""The API key and TLS, on both ports."""

import ssl
import subprocess

import grpc
import httpx
import openai
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from paceline.cluster.client import Client, PacelineError
from paceline.proto.system.errors import StartupError
from tests.support.clusters import PACELINE, running_cluster

AUTHORITY = trustme.CA()
ROOT = AUTHORITY.cert_pem.bytes()


@pytest.fixture(scope="module")
def guarded(granite, tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    pem.write_text(pem.read_text(), "utf-8-sig", newline="\r\n")  # as Notepad would save it
    with running_cluster(granite, api_key="sesame", tls_cert=str(pem), tls_key=str(pem)) as cluster:
        yield cluster


def test_http(guarded):
    url = guarded.url.replace("http", "https")
    http = httpx.Client(verify=ssl.create_default_context(cadata=ROOT.decode()), trust_env=False)
    open_routes = ["/health", "/live", "/metrics"]
    for path in [*open_routes, "/v1/models", "/version", "/tokenizer_info"]:
        assert http.get(url + path).status_code == (200 if path in open_routes else 401)
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", http_client=http)
    assert sdk.completions.create(model="", prompt="Hi").usage.completion_tokens
    with pytest.raises(openai.AuthenticationError):
        sdk.with_options(api_key="sesam").completions.create(model="", prompt="Hi")
    with pytest.raises(httpx.TransportError):
        guarded.get("/health")


def test_grpc(guarded, tmp_path):
    with Client(guarded.address, api_key="sesame", tls=ROOT) as client:
        assert client.generate("Hi", max_tokens=1).usage.completion_tokens == 1
    for key in (None, "wrong"):
        with Client(guarded.address, api_key=key, tls=ROOT) as client:
            for call in (lambda: client.generate("Hi"), lambda: list(client.stream("Hi"))):
                with pytest.raises(PacelineError, match="API key") as refusal:
                    call()
                assert refusal.value.code == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(PacelineError, match="not available"):
        guarded.client.server_info()
    with grpc.secure_channel(guarded.address, grpc.ssl_channel_credentials(ROOT)) as channel:
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )
        assert VllmEngineStub(channel).HealthCheck(vllm.HealthCheckRequest()).healthy
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            VllmEngineStub(channel).GetModelInfo(vllm.GetModelInfoRequest())
    (tmp_path / "ca.pem").write_bytes(ROOT)
    flags = ["--address", guarded.address, "--api-key", "sesame", "--tls-ca", tmp_path / "ca.pem"]
    subprocess.run([PACELINE, "generate", "Hi", "--max-tokens", "2", *flags], check=True)


def test_unusable_tls_files_stop_start_up(granite):
    not_pem = str(granite / "config.json")
    for flags, message in ({}, "go together"), ({"tls_key": not_pem}, "must be a PEM"):
        refused = pytest.raises(StartupError, match=message)
        with refused, running_cluster(granite, tls_cert=not_pem, **flags):
            pass
