"""The gRPC and HTTP ports of a real two-rank cluster."""

import asyncio
import json
import math
import shutil
import subprocess

import grpc
import psutil
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from paceline.cluster.client import AsyncClient, PacelineError
from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from paceline.router.frontend.formats.tokenizer import Tokenizer
from tests.checkpoints import EOS, VOCAB_SIZE
from tests.support.clusters import bystander, essence, frozen_worker, running_cluster, wait_until
from tests.support.responses import join_responses

LONG = {"temperature": 0, "max_tokens": 380, "ignore_eos": True, "max_drafts": 0}
GENERATED = "vllm:generation_tokens_total"


def test_text_chat_and_ids_are_three_ways_to_write_a_prompt(cluster, granite):
    text = "<|role|>user\nThe sky<|end|><|role|>assistant\n"
    prompts = [text, [{"role": "user", "content": "The sky"}], Tokenizer(granite).encode(text)]
    replies = cluster.one_by_one([(prompt, {"max_tokens": 20}) for prompt in prompts])
    assert essence(replies[0]) == essence(replies[1]) == essence(replies[2])
    assert replies[0].choices[0].text == Tokenizer(granite).decode(replies[0].choices[0].token_ids)


def test_a_stream_joins_to_the_whole_reply_with_either_client(cluster, plain):
    async def stream():
        async with AsyncClient(cluster.address) as client:
            return [piece async for piece in client.stream("The sky is", **LONG)]

    expected = essence(plain.client.generate("The sky is", **LONG))
    for pieces in (list(cluster.client.stream("The sky is", **LONG)), asyncio.run(stream())):
        assert len(pieces) > 1
        assert [piece.HasField("usage") for piece in pieces].index(True) == len(pieces) - 1
        assert essence(join_responses(pieces)) == expected


def test_each_way_to_end(cluster):
    generate = cluster.client.generate
    full = generate("The sea", ignore_eos=True)
    assert full.usage.prompt_tokens + full.usage.completion_tokens == 400
    text, ids = full.choices[0].text, list(full.choices[0].token_ids)
    assert full.choices[0].finish_reason == FINISH_REASON_LENGTH
    by_text = generate("The sea", stop=text[20:25], ignore_eos=True).choices[0]
    assert by_text.text == text[: text.index(text[20:25])]
    by_id = generate("The sea", stop_token_ids=[ids[9]], ignore_eos=True).choices[0]
    assert by_id.token_ids == ids[: ids.index(ids[9]) + 1]
    assert by_text.finish_reason == by_id.finish_reason == FINISH_REASON_STOP
    replies = cluster.all_at_once([([token], {"max_tokens": 99}) for token in range(2, 40)])
    by_eos = [reply.choices[0] for reply in replies if EOS in reply.choices[0].token_ids]
    assert {(c.token_ids[-1], c.finish_reason) for c in by_eos} == {(EOS, FINISH_REASON_STOP)}


BAD_REQUESTS = [
    ("", {}, "prompt is empty"),
    ([], {}, "prompt is empty"),
    ([1] * 400, {}, "400 tokens .* context holds 400"),
    ("x" * 1_000_000, {}, "1000000 bytes"),
    ([1, VOCAB_SIZE], {}, "token id 389, outside the vocabulary"),
    ([1], {"max_tokens": 0}, "max_tokens must be at least 1"),
    ([1], {"max_tokens": 400}, "make 401"),
    ([1], {"stop": ""}, "stop string"),
    ([1], {"stop": ["x"] * 17}, "stop has 17 entries"),
    ([1], {"stop_token_ids": [2**32 - 1]}, "stop_token_ids has token id"),
    ([{"role": "<|end|>", "content": "hello"}], {}, "role"),
    *(
        ([1], {name: value}, f"{name} is")
        for name in ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty")
        for value in (math.nan, math.inf, -3, 101)
    ),
    ([1], {"top_p": 0}, "top_p is 0"),
    ([1], {"n": 0}, "n is 0; it must be from 1 to 128"),
    ([1], {"logprobs": 21}, "logprobs is 21"),
    ([1], {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias has token id 389"),
    ([1], {"logit_bias": {1: math.nan}}, "logit_bias is nan"),
    ([1], {"min_tokens": 3, "max_tokens": 2}, "min_tokens is 3"),
]


def test_bad_requests_are_refused_by_name_and_nobody_else_notices(cluster, plain):
    with bystander(cluster, plain):
        for prompt, options, message in BAD_REQUESTS:
            with pytest.raises(PacelineError, match=message) as refusal:
                cluster.client.generate(prompt, **options)
            assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_a_client_that_leaves_frees_its_sequence(cluster, ending):
    before = cluster.metric(GENERATED)
    with frozen_worker(cluster):
        with pytest.raises((PacelineError, asyncio.CancelledError)) as stopped:
            asyncio.run(leave(cluster, ending))
        cluster.assert_clean()
    assert ending == "cancel" or stopped.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert cluster.client.generate("The end", max_tokens=1).usage.completion_tokens == 1
    assert cluster.metric(GENERATED) == before + 1


async def leave(cluster, ending):
    async with AsyncClient(cluster.address) as client:
        timeout = 1.0 if ending == "deadline" else None
        call = asyncio.ensure_future(anext(client.stream("The fox", timeout=timeout, **LONG)))
        if ending == "cancel":
            await asyncio.to_thread(wait_until, lambda: cluster.metric("vllm:num_requests_running"))
            call.cancel()
        await call


def test_a_small_pool_and_a_short_queue(granite):
    with running_cluster(granite, kv_cache_tokens=64, max_num_seqs=1, max_waiting=2) as small:
        with pytest.raises(PacelineError, match=r"KV pool holds 64 \(--kv-cache-tokens\)"):
            small.client.generate([5] * 30, max_tokens=35)
        assert small.client.generate([5] * 30, ignore_eos=True).usage.completion_tokens == 34
        with pytest.raises(PacelineError, match="2 requests are waiting") as refusal:
            small.all_at_once([([5], {"ignore_eos": True})] * 30)
        assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        small.assert_clean()


def test_health_info_and_metrics(cluster, plain):
    assert cluster.get("/health").status_code == cluster.get("/live").status_code == 200
    with grpc.insecure_channel(cluster.address) as channel:
        for service in ("", "paceline.v1.Inference"):
            request = health_pb2.HealthCheckRequest(service=service)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
            assert status == health_pb2.HealthCheckResponse.SERVING
    info = cluster.client.server_info()
    assert (info.model, info.max_model_len, len(info.ranks)) == ("tiny", 400, 2)
    assert info.ranks[1].weight_bytes < 0.8 * plain.client.server_info().ranks[0].weight_bytes
    names = ["prompt_tokens_total", "generation_tokens_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"]
    before = [cluster.metric(f"vllm:{name}") for name in names]
    cluster.client.generate([5, 6, 7], max_tokens=4, ignore_eos=True)
    after = [cluster.metric(f"vllm:{name}") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [3, 4, 1, 1, 1]


def test_reflection_is_enough_to_make_a_call(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        method = pool.FindServiceByName("paceline.v1.Inference").methods_by_name["Generate"]
        kinds = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        request, response = kinds
        call = channel.unary_unary("/paceline.v1.Inference/Generate")
        body = json_format.ParseDict({"text": "The sky", "maxTokens": 3, "minTokens": 3}, request())
        assert response.FromString(call(body.SerializeToString())).usage.completion_tokens == 3


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_works_unaided(cluster):
    body = '{"chat": {"messages": [{"role": "user", "content": "Hi"}]}, "seed": 7, "n": 2}'
    command = ["grpcurl", "-plaintext", "-d", body, cluster.address]
    reply = json.loads(subprocess.check_output([*command, "paceline.v1.Inference/Generate"]))
    expected = cluster.client.generate(
        [{"role": "user", "content": "Hi"}], temperature=1, seed=7, n=2
    )
    assert essence(json_format.ParseDict(reply, type(expected)())) == essence(expected)


def test_every_listener_is_on_loopback(cluster):
    listeners = [
        connection.laddr.ip
        for child in (*cluster.supervisor.children, *cluster.supervisor.frontends)
        for connection in psutil.Process(child.process.pid).net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    # These are the APIs', as ranks that share memory need none.
    assert len(listeners) == 2 * len(cluster.frontends)
    assert set(listeners) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
