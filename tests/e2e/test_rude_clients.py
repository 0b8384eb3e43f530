"""Clients that leave, never read or come in crowds cost the server nothing that lasts."""

import asyncio
import json
import random
import socket
from contextlib import suppress

import grpc
import psutil
import pytest

from paceline.cluster.client import AsyncClient, PacelineError
from tests.support.clusters import bystander, frozen_worker, running_cluster, wait_until

LONG = {"prompt": [5], "max_tokens": 390, "ignore_eos": True, "max_drafts": 0}


def raw_request(**body):
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return head % len(data) + data


def http_address(cluster):
    return "127.0.0.1", int(cluster.url.rsplit(":", 1)[1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_sequences_without_another_step(cluster, stream):
    with frozen_worker(cluster):
        with socket.create_connection(http_address(cluster)) as connection:
            connection.sendall(raw_request(**LONG, stream=stream, n=3))
            states = "running", "waiting"
            wait_until(lambda: any(cluster.metric(f"vllm:num_requests_{each}") for each in states))
        cluster.assert_clean()


def test_a_thousand_connections_that_leave_at_random(cluster, plain):
    rng, router = random.Random(0), psutil.Process(cluster.supervisor.children[0].process.pid)
    processes = {router, *cluster.frontends}

    async def over_http():
        request = raw_request(**LONG, stream=rng.random() < 0.7, n=rng.choice([1, 3]), logprobs=3)
        reader, writer = await asyncio.open_connection(*http_address(cluster))
        writer.write(request[: rng.choice([9, len(request) - 5, *[None] * 4])])
        with suppress(TimeoutError):
            await asyncio.wait_for(reader.readexactly(rng.choice([1, 3000])), rng.random() / 5)
        rng.choice([writer.close, writer.transport.abort])()

    async def over_grpc():
        async with AsyncClient(cluster.address) as client:
            with suppress(PacelineError):
                await anext(client.stream(**LONG, timeout=rng.random() / 5))

    async def crowd(size):
        async def one_after_another():
            for _ in range(size // 50):
                await rng.choice([over_http, over_http, over_grpc])()

        await asyncio.gather(*(one_after_another() for _ in range(50)))

    asyncio.run(crowd(300))
    memory = {each: each.memory_info().rss for each in processes}
    files = {each: each.num_fds() for each in processes}
    with bystander(cluster, plain):
        asyncio.run(crowd(1000))
    wait_until(lambda: all(each.num_fds() <= files[each] + 2 for each in processes))
    assert all(each.memory_info().rss < memory[each] + (8 << 20) for each in processes)


def test_limits_on_unread_output_and_on_waiting(granite, plain):
    flags = {"max_unread_bytes": 300_000, "max_waiting": 130, "kv_cache_tokens": 60_000}
    with running_cluster(granite, **flags) as small:
        heavy = {**LONG, "n": 128, "logprobs": 20}
        with bystander(small, plain) as beside, socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            deaf.connect(http_address(small))
            deaf.sendall(raw_request(**heavy, stream=True))
            wait_until(lambda: small.metric("vllm:num_requests_running") > 9)
            wait_until(lambda: small.metric("vllm:num_requests_running") <= 1)
            others = sum(reply.usage.completion_tokens for reply in beside)
            assert small.metric("vllm:generation_tokens_total") - others < 128 * 390 / 2
            received = b""
            while b"[DONE]" not in received[-99:]:
                received += deaf.recv(1 << 20)
            assert b"too_much_unread" in received[-999:]
        # A reply that is not streamed has no reader to fall behind.
        whole = small.client.generate(**heavy | {"max_tokens": 20})
        assert whole.usage.completion_tokens * (48 + 8 * 20) > flags["max_unread_bytes"]

        scored = {"prompt": [[5] * 400] * 9, "prompt_logprobs": 20}
        for repeats in (scored, {"prompt": [388] * 400, "echo": True, "n": 99}):
            assert "would repeat" in small.post("/v1/completions", **repeats).text
        never = small.post("/v1/completions", prompt=[[5]] * 300)
        assert (never.status_code, "--max-waiting" in never.text) == (400, True)
        with frozen_worker(small), socket.create_connection(http_address(small)) as crowd:
            crowd.sendall(raw_request(prompt=[[5]] * 130, max_tokens=300))
            wait_until(lambda: small.metric("vllm:num_requests_waiting"))
            refused = small.post("/v1/completions", prompt="a", n=65)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            with pytest.raises(PacelineError) as refusal:
                small.client.generate("a", n=65)
            assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        small.assert_clean()
