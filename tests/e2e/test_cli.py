"""The `paceline` command as a person runs it: how it starts, how it refuses and how it ends."""

import json
import os
import re
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection

import httpx
import psutil
import pytest
import torch
import trustme
from safetensors.torch import load_file, save_file

from paceline.cluster.client import Client, PacelineError
from tests.checkpoints import edit_json
from tests.support.clusters import essence, wait_until
from tests.support.commands import assert_refused, run
from tests.support.hub import MODEL, running_hub
from tests.support.responses import join_responses
from tests.support.servers import FREE_PORTS, serve


@pytest.mark.parametrize(("sent", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_signal_to_the_supervisor_ends_everything_even_if_frozen(granite, sent, status):
    with serve(granite, PACELINE_RANKS="2") as server:
        server.wait_until_ready()
        for child in server.children(3):
            child.suspend()
        os.killpg(server.process.pid, getattr(signal, sent))
        assert server.status() == status
        assert "process=supervisor message=loading rank=1 percent=100" in server.log
        assert "Traceback" not in server.log


def test_sigterm_drains_and_the_log_has_ids_but_no_text(granite, plain):
    options = {"max_tokens": 400, "ignore_eos": True, "temperature": 0}
    with ThreadPoolExecutor(1) as pool, serve(granite, "--log-format", "json") as server:
        server.wait_until_ready()
        _, rank = server.children(2)
        http, client = httpx.Client(base_url=server.url, trust_env=False), Client(server.address)
        refused = {"messages": [{"role": "confidential", "content": "confidential"}]}
        http.post("/v1/chat/completions", json=refused)
        body = {"prompt": "confidential", "max_tokens": 2, "ignore_eos": True}
        http.post("/v1/completions", json=body, headers={"x-request-id": "mine-1"})
        rank.suspend()  # so that the reply cannot end before the signal
        pieces = pool.submit(list, client.stream("The dog", **options))
        open_request = re.compile(r"^vllm:num_requests_(running|waiting)\S* 1", re.M)
        wait_until(lambda: open_request.search(http.get("/metrics").text))
        for process in server.seen:  # as systemd does
            process.terminate()
        wait_until(lambda: http.get("/health").text == "draining\n")
        assert [http.get(path).status_code for path in ("/health", "/live")] == [503, 200]
        assert http.post("/v1/completions", json=body).status_code == 503
        with pytest.raises(PacelineError, match="shutting down"):
            client.generate("x")
        rank.resume()
        reply = join_responses(pieces.result())
        assert essence(reply) == essence(plain.client.generate("The dog", **options))
        assert server.status() == 0
        assert "confidential" not in server.log
        ended = [line for line in map(json.loads, server.log.splitlines()) if "request_id" in line]
    assert (ended[1]["request_id"], ended[1]["completion_tokens"]) == ("mine-1", 2)
    outcomes = " ".join(line["outcome"] for line in ended)
    assert outcomes == "invalid_request finished not_ready not_ready finished"


# A tiny rank is warm within milliseconds of its fork, too soon for a test to be sure to stop it.
STOP_EACH_RANK = """
import os, signal, sys
if "paceline.cluster.supervisor.fork_server" in sys.orig_argv:
    os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGSTOP))
"""


def test_the_http_port_answers_from_before_the_download_until_the_router_dies(granite, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    trusted = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    with running_hub() as hub:
        hub.push(granite)
        hub.weights_may_go.clear()
        (tmp_path / "sitecustomize.py").write_text(STOP_EACH_RANK)
        home = hub.environment(tmp_path) | {"PYTHONPATH": str(tmp_path)}
        with serve(MODEL, "--tls-cert", pem, "--tls-key", pem, **home) as server:
            wait_until(lambda: "message=listening" in server.log)
            port = int(re.search(r"http=127.0.0.1:(\d+)", server.log)[1])
            url = f"https://127.0.0.1:{port}"
            http = httpx.Client(base_url=url, verify=trusted, trust_env=False, timeout=60)

            def probes():
                return tuple(http.get(path).status_code for path in ("/live", "/health"))

            assert (probes(), server.process.children()) == ((200, 503), [])
            refused = http.post("/v1/completions", json={"prompt": "x" * 10**6})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            hub.weights_may_go.set()
            router, rank = server.children(2)
            wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
            slow = HTTPSConnection("127.0.0.1", port, context=trusted)
            slow.connect()
            while not http.get("/metrics").is_success:  # which only the router has
                assert probes() == (200, 503)
            slow.request("GET", "/live")
            assert slow.getresponse().status == 200
            if not server.frontends:  # for whose replacements the supervisor keeps the socket
                sockets = server.process.net_connections
                wait_until(lambda: all(each.status != "LISTEN" for each in sockets()))
            assert probes() == (200, 503)
            router.kill()
            assert server.status() == 1
            assert server.log.splitlines()[-1] == "error: router died (killed)"


def test_sigterm_does_not_wait_for_a_download(granite, tmp_path):
    with running_hub() as hub:
        hub.push(granite)
        hub.weights_may_go.clear()
        with serve(MODEL, **hub.environment(tmp_path)) as server:
            assert hub.weights_asked_for.wait(60)
            server.process.terminate()
            assert server.status() == 0


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_port_in_use(granite, flag):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = run("serve", granite, *FREE_PORTS, flag, port, "--host", "localhost")
    assert_refused(result, rf"{port} \({flag}\): address already in use")


def test_checkpoints_that_cannot_load(granite_copy):
    def refused(message):
        assert_refused(run("serve", granite_copy, "--ranks", 2, *FREE_PORTS), message)

    weights = granite_copy / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file({**tensors, "extra": torch.ones(1)}, weights)
    refused("no use for tensor extra")
    weights.unlink()
    refused("model.safetensors is missing")
    edit_json(granite_copy / "config.json", model_type="mamba")
    refused("unknown architecture 'mamba'")
    assert_refused(run("serve", granite_copy / "absent"), "absent is not a folder")


def test_generate_with_a_server_and_with_a_model(cluster, granite):
    expected = cluster.client.generate([{"role": "user", "content": "Hi"}], max_tokens=6)
    remote = run("generate", "Hi", "--address", cluster.address, "--max-tokens", 6)
    own = run("generate", "-", "--model", granite, "--max-tokens", 6, input="Hi")
    assert remote.stdout == own.stdout == expected.choices[0].text + "\n"
    assert "drafts accepted" in own.stderr
    assert_refused(run("generate", "x" * 999, "--address", cluster.address), "context holds 400")


def test_the_http_port_in_place_of_the_grpc_port(cluster):
    refused = pytest.raises(PacelineError, match="may be the server's HTTP port")
    with Client(cluster.url.removeprefix("http://")) as client, refused:
        client.server_info()
    assert_refused(run("bench", "--address", cluster.url), "is a URL; give the server's gRPC port")


def test_bench(cluster, tmp_path):
    bench = ["bench", "--address", cluster.address, "--max-tokens", 5]
    figures = json.loads(run(*bench, "--streams", 3, "--json").stdout)
    assert [figures[name] for name in ("requests", "prompt_tokens", "output_tokens")] == [
        12,
        384,
        60,
    ]
    workload = tmp_path / "prompts.jsonl"
    lines = ['{"prompt": "a"}', "", '{"messages": [{"role": "user", "content": "b"}]}']
    workload.write_text("\r\n".join(lines), "utf-8-sig")
    assert re.search(r"output tokens +10\b", run(*bench, "--workload", workload).stdout)
    workload.write_text('{"prompt": "a"}\n{"text": "b"}')
    assert_refused(run(*bench, "--workload", workload), "line 2: expected")
