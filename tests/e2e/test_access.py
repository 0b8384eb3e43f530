"""The keys and TLS, on both ports."""

import ssl
import subprocess
from functools import partial
from unittest.mock import Mock

import grpc
import httpx
import openai
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from paceline.cluster.client import Client, PacelineError
from paceline.common.errors import StartupError
from paceline.router.frontend.apis.training import TrainingApi
from tests.support.clusters import PACELINE, running_cluster

AUTHORITY = trustme.CA()
ROOT = AUTHORITY.cert_pem.bytes()


@pytest.fixture(scope="module")
def guarded(granite, tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    pem.write_text(pem.read_text(), "utf-8-sig", newline="\r\n")  # as Notepad would save it
    keys = {"api_key": "sesame\r\nbarley\r\n", "admin_key": "root\n"}  # as Secrets hold them
    tls = {"tls_cert": str(pem), "tls_key": str(pem)}
    with running_cluster(granite, enable_training_routes=True, **keys, **tls) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def http(guarded):
    trust, url = (
        ssl.create_default_context(cadata=ROOT.decode()),
        guarded.url.replace("http", "https"),
    )
    with httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def vllm_stub(guarded):
    with grpc.secure_channel(guarded.address, grpc.ssl_channel_credentials(ROOT)) as channel:
        yield VllmEngineStub(channel)


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def test_http(guarded, http):
    url = guarded.url.replace("http", "https")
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


def test_each_key_has_a_prefix_cache_of_its_own_on_every_api(guarded, http, vllm_stub):
    def over_http(path, text, key, **body):
        if not body:
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
        usage = http.post(path, json={"model": "", **body}, headers=bearer(key)).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    def completions(text, key):
        return over_http("/v1/completions", text, key, prompt=text, max_tokens=1)

    def responses(text, key):
        return over_http("/v1/responses", text, key, input=text, max_output_tokens=1)

    def ours(text, key):
        with Client(guarded.address, api_key=key, tls=ROOT) as client:
            return client.generate(text, max_tokens=1).usage.cached_tokens

    def vllms(text, key):
        request = vllm.GenerateRequest(text=text, sampling_params={"max_tokens": 1})
        (reply,) = vllm_stub.Generate(request, metadata=bearer(key))
        return reply.complete.cached_tokens

    chats = [partial(over_http, path) for path in ("/v1/chat/completions", "/v1/messages")]
    for number, cached_tokens in enumerate([*chats, completions, responses, ours, vllms]):
        assert http.post("/reset_prefix_cache", headers=bearer("root")).json()["success"]
        text = f"{number} is a private matter. " * 8
        hits = [cached_tokens(text, key) > 0 for key in ("sesame", "barley", "root") * 2]
        assert hits == [False] * 3 + [True] * 3, cached_tokens


def test_a_key_aborts_only_its_own_requests(http, vllm_stub):
    assert http.post("/pause?mode=keep", headers=bearer("root")).is_success
    request = vllm.GenerateRequest(
        request_id="same", text="Hi", sampling_params={"max_tokens": 2, "ignore_eos": True}
    )
    calls = [vllm_stub.Generate(request, metadata=bearer(key)) for key in ("sesame", "barley")]
    for call in calls:
        call.initial_metadata()  # which comes once it is queued
    vllm_stub.Abort(vllm.AbortRequest(request_ids=["same"]), metadata=bearer("barley"))
    assert http.post("/resume", headers=bearer("root")).is_success
    assert [next(call).complete.finish_reason for call in calls] == ["length", "abort"]


def test_no_api_key_opens_a_training_route(http):
    for method, path, _ in TrainingApi(Mock()).routes():
        for headers in bearer("sesame"), []:
            answer = http.request(method, path, headers=headers)
            assert answer.status_code == 401
            assert "--admin-key" in answer.json()["error"]["message"]


def test_the_metrics_name_the_weights_after_a_good_reload_and_a_bad_one(http, granite_copy):
    def reload(folder, version):
        body = {"model_path": str(folder), "weight_version": version}
        answer = http.post("/update_weights_from_disk", json=body, headers=bearer("root")).json()
        families = text_string_to_metric_families(http.get("/metrics").text)
        (info,) = next(each.samples for each in families if each.name == "paceline:model_info")
        assert info.labels["system_fingerprint"] == answer["system_fingerprint"]
        return answer["success"], info.labels["weight_version"]

    assert reload(granite_copy, 'step "7"') == (True, 'step "7"')
    assert reload(granite_copy / "absent", "step 8") == (False, 'step "7"')


def test_a_body_as_large_as_an_agents_history_is_served(http):
    body = {"prompt": "Hi", "max_tokens": 1, "metadata": {"screenshots": "A" * 33_000_000}}
    assert http.post("/v1/completions", json=body, headers=bearer("sesame")).status_code == 200


def test_unusable_tls_files_stop_start_up(granite):
    not_pem = str(granite / "config.json")
    for flags, message in ({}, "go together"), ({"tls_key": not_pem}, "must be a PEM"):
        refused = pytest.raises(StartupError, match=message)
        with refused, running_cluster(granite, tls_cert=not_pem, **flags):
            pass
