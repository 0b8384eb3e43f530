"""Both ports, before an engine whose ranks never come: each refusal is logged and counted once."""

import asyncio
import logging
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import grpc
import httpx
import pytest
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import CAUSE_RELOAD, Order, Reloaded, Serving
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.errors import NotReady
from paceline.router.frontend.apis.anthropic.routes import AnthropicApi
from paceline.router.frontend.apis.openai.routes import OpenAiApi
from paceline.router.frontend.grpc import server as grpc_intake
from paceline.router.frontend.grpc.server import GrpcServer
from paceline.router.frontend.http.server import HttpServer
from tests.router.requests import make_engine, pretend_ranks

KEY = {"authorization": "Bearer k"}
GENERATE = "/paceline.v1.Inference/Generate"
Code = grpc.StatusCode


@asynccontextmanager
async def ports(model, **flags):
    settings = Settings(
        device="cpu", grpc_port=0, http_port=0, api_key="k", kv_cache_tokens=512, **flags
    )
    launch, addresses = plan_launches(str(model), settings)[0], Serving()
    launch.model.revision = "abc123"
    core, engine = make_engine(launch)
    servers = [
        HttpServer(engine, launch.router, [OpenAiApi(engine), AnthropicApi(engine)]),
        GrpcServer(engine, launch.router),
    ]
    for server in servers:
        server.add_address(addresses)
    running = asyncio.gather(*(server.serve() for server in servers))
    await engine.start()
    url = f"http://{addresses.http_address}"
    async with (
        httpx.AsyncClient(base_url=url, headers=KEY, trust_env=False, timeout=60) as http,
        grpc.aio.insecure_channel(addresses.grpc_address) as channel,
    ):
        await channel.channel_ready()
        yield http, channel, SimpleNamespace(core=core, engine=engine), servers[1]
    await asyncio.gather(*(server.stop(0) for server in servers), running)


async def samples(http, name):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return [each for family in families for each in family.samples if each.name == name]


async def assert_recorded(http, caplog, expected):
    """`expected` has each line's code, and the start of its reason."""
    lines = [each for each in caplog.records if hasattr(each, "request_id")]
    assert [each.code for each in lines] == [code for code, _ in expected]
    assert [each.reason[: len(why)] for each, (_, why) in zip(lines, expected, strict=True)] == [
        why for _, why in expected
    ]
    assert "secret" not in str([vars(each) for each in lines])
    for each in await samples(http, "paceline:refusals_total"):
        assert each.value == sum(line.code == each.labels["code"] for line in lines)
    rejections = await samples(http, "vllm:admission_rejections_total")
    assert sum(each.value for each in rejections) == len(lines)


@pytest.fixture(autouse=True)
def _log_requests(caplog):
    caplog.set_level(logging.INFO, "paceline")


def test_over_http(granite, caplog):
    use = "guided_choice is not supported; use structured_outputs.choice"
    refused = [
        ({"guided_choice": ["secret"]}, 400, "invalid_request", use),
        ({"seed": "secret"}, 400, "invalid_request", "seed is not valid"),
        ({"model": "secret"}, 404, "model_not_found", "that model is not served"),
        ({"metadata": [[]] * 300_000}, 413, "too_large", "the body has over 131072 keys"),
        ({}, 503, "not_ready", "the model is still loading"),
    ]

    async def send():
        async with ports(granite) as (http, *_):
            for fields, status, code, _ in refused:
                answer = await http.post("/v1/completions", json={"prompt": "secret", **fields})
                assert (answer.status_code, answer.json()["error"]["code"]) == (status, code)
            await http.get("/v1/models", headers={"authorization": "Bearer secret"})
            await http.post("/v1/embeddings")
            await http.get("/live", headers={"x": "secret" * 11_000})
            await http.post("/tokenize", json={"prompt": "🦊" * 300_000})
            await http.post("/detokenize", json={"tokens": [388] * 100_000})
            expected = [
                *(each[2:] for each in refused),
                ("invalid_api_key", "the API key is missing or wrong"),
                ("no_such_route", "POST /v1/embeddings is not a route"),
                ("headers_too_large", "the headers are over 65536 bytes"),
                *[("too_large", "the text has 1200000 bytes")] * 2,
            ]
            await assert_recorded(http, caplog, expected)

    uvloop.run(send())


def test_web_pages_are_refused_in_each_apis_shape(granite, caplog):
    async def send():
        async with ports(granite) as (http, *_):
            page = {"origin": "https://secret.example", "content-type": "text/plain"}
            answer = await http.post("/v1/completions", content='{"prompt": "a"}', headers=page)
            assert (answer.status_code, answer.json()["error"]["code"]) == (
                403,
                "origin_not_allowed",
            )
            answer = await http.post("/v1/messages", json={}, headers=page)
            assert (answer.status_code, answer.json()["type"]) == (403, "error")
            answer = await http.get("/metrics", headers={"host": "secret.example"})
            assert (answer.status_code, answer.json()["error"]["code"]) == (403, "host_not_allowed")
            expected = [
                *[("origin_not_allowed", "the Origin ... is not in --allowed-origins")] * 2,
                ("host_not_allowed", "the Host ... is not in --allowed-hosts"),
            ]
            await assert_recorded(http, caplog, expected)

    uvloop.run(send())


def test_a_refused_schema_or_tool_is_logged_with_more_than_its_field(granite, caplog):
    unique = {"properties": {"secret": {"type": "array", "uniqueItems": True}}}
    guided = {"x-guidance": "secret"}
    refused = [
        ({"json_schema": unique}, "json_schema cannot be used as a strict schema"),
        ({"json_schema": guided}, "json_schema has an x-guidance that is not an object"),
        (
            {"tools": [{"function": {"name": "a secret"}}]},
            "tools has a name, ..., that is repeated",
        ),
    ]

    async def send():
        async with ports(granite) as (http, _, router, _):
            pretend_ranks(router.core)  # so that requests are validated
            for fields, _ in refused:
                body = {"messages": [{"role": "user", "content": "secret"}], **fields}
                assert (await http.post("/v1/chat/completions", json=body)).status_code == 400
            await assert_recorded(http, caplog, [("invalid_request", why) for _, why in refused])

    uvloop.run(send())


def test_the_priority_header_overrides_the_body(granite, monkeypatch):
    seen = []

    def serve(_, request, **__):
        seen.append(request.priority)
        raise NotReady("no ranks")

    async def send():
        async with ports(granite) as (http, _, router, _):
            monkeypatch.setattr(router.engine, "serve", serve)
            chat = "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}
            for path, body in chat, ("/v1/completions", {"prompt": "a"}):
                post = partial(http.post, path, json={**body, "priority": 5})
                await post()
                for value in "-3", "0":
                    await post(headers={"X-Vllm-Priority": value})
                for value in "high", "1.5", str(2**63):
                    answer = await post(headers={"X-Vllm-Priority": value})
                    assert (answer.status_code, answer.json()["error"]["param"]) == (
                        400,
                        "priority",
                    )

    uvloop.run(send())
    assert seen == [5, -3, 0] * 2


def test_over_grpc(granite, caplog, monkeypatch):
    monkeypatch.setattr(grpc_intake, "BODY_SECONDS", 1)
    crowd = GenerateRequest(chat={"messages": [{}] * 1000}).SerializeToString() * 300
    long_prompt = GenerateRequest(token_ids={"ids": [300] * 400_000}).SerializeToString()
    refused = [
        (crowd, Code.INVALID_ARGUMENT, "too_large", "the message has over 131072 fields"),
        (b"\xff", Code.INVALID_ARGUMENT, "invalid_request", "the message is not a valid"),
        (long_prompt, Code.UNAVAILABLE, "not_ready", "the model is still loading"),
        (
            b" " * (9 << 20),
            Code.RESOURCE_EXHAUSTED,
            "invalid_request",
            "the message is missing, or",
        ),
    ]

    async def send():
        async with ports(granite) as (http, channel, *_):
            metadata = tuple(KEY.items())
            for message, status, code, _ in refused:
                call = channel.unary_unary(GENERATE)(message, metadata=metadata)
                assert await call.code() == status
                assert ("retry-after" in await call.trailing_metadata()) == (code == "not_ready")
            half_sent = channel.stream_unary(GENERATE)(metadata=metadata)
            assert await half_sent.code() == Code.DEADLINE_EXCEEDED
            assert await channel.unary_unary(GENERATE)(b"").code() == Code.UNAUTHENTICATED
            foreign = vllm.GenerateRequest(text="secret", data_parallel_rank=1)
            generate = channel.unary_stream("/vllm.grpc.engine.VllmEngine/Generate")
            await generate(foreign.SerializeToString(), metadata=metadata).code()
            expected = [
                *(each[2:] for each in refused),
                ("timeout", "the message took over 1 seconds"),
                ("invalid_api_key", "the API key is missing or wrong"),
                (
                    "invalid_request",
                    "data_parallel_rank is not supported",
                ),
            ]
            await assert_recorded(http, caplog, expected)

    uvloop.run(send())


def test_every_call_of_a_burst_is_queued_or_refused_and_counted(granite, caplog):
    caplog.set_level(logging.WARNING, "paceline")
    message = GenerateRequest(token_ids={"ids": [5]}).SerializeToString()
    room, connections, calls = 8, 6, 300  # together, they pass the 1,000 at which gRPC cancels

    async def send():
        async with ports(granite, max_waiting=room, max_num_seqs=1) as (http, _, router, server):
            pretend_ranks(router.core)  # so that requests are queued
            server.add_address(addresses := Serving())
            apart = [("grpc.use_local_subchannel_pool", 1)]
            channels = [
                grpc.insecure_channel(addresses.grpc_address, apart) for _ in range(connections)
            ]
            codes, refused = [], asyncio.Event()
            loop = asyncio.get_running_loop()

            def note(call):
                codes.append(call.code())
                if len(codes) == connections * calls - room:
                    refused.set()

            # The server takes no call while this holds its loop.
            for channel in channels:
                generate = channel.unary_unary(GENERATE)
                for _ in range(calls):
                    call = generate.future(message, metadata=tuple(KEY.items()))
                    call.add_done_callback(partial(loop.call_soon_threadsafe, note))
            await refused.wait()
            assert Counter(codes) == {Code.RESOURCE_EXHAUSTED: connections * calls - room}
            refusals = await samples(http, "paceline:refusals_total")
            assert {s.labels["code"]: s.value for s in refusals if s.value} == {
                "overloaded": len(codes)
            }
            for channel in channels:
                await asyncio.to_thread(channel.close)

    uvloop.run(send())


def test_the_metrics_name_new_weights_only_once_they_serve(granite):
    async def reload():
        async with ports(granite) as (http, _, router, _):
            core, reloads = router.core, router.core.reloads
            pretend_ranks(core, "old")
            old = core.status.fingerprint

            async def named():
                (info,) = await samples(http, "paceline:model_info")
                return [
                    info.labels[name]
                    for name in ("revision", "system_fingerprint", "weight_version")
                ]

            reloading = asyncio.create_task(reloads.reload("folder", "step-7" + "!" * 999))
            await asyncio.sleep(0)
            reloads.note_restart(Order(restart={"cause": CAUSE_RELOAD}))
            pretend_ranks(core, "new")
            assert (new := core.status.fingerprint) != old
            assert await named() == ["abc123", old, ""]
            reloads.finish(Reloaded(success=True))
            await reloading
            assert await named() == ["", new, "step-7".ljust(128, "!")]

    uvloop.run(reload())


def test_the_log_version_and_metrics_name_the_model(granite, caplog):
    async def ask():
        async with ports(granite) as (http, *_):
            (info,) = await samples(http, "paceline:model_info")
            return info.labels, (await http.get("/version")).json()

    answers = uvloop.run(ask())
    (line,) = (vars(each) for each in caplog.records if each.msg == "model")
    for named in (*answers, line):
        assert (named["revision"], named["quantization"]) == ("abc123", "none")


def test_unnamed_health_is_green_while_loading_and_red_while_draining(granite):
    async def ask():
        async with ports(granite) as (_, channel, router, server):
            check = health_pb2_grpc.HealthStub(channel).Check
            loading = await check(health_pb2.HealthCheckRequest())
            await router.core.drain(0)
            await server.set_ready(False)
            return loading.status, (await check(health_pb2.HealthCheckRequest())).status

    statuses = health_pb2.HealthCheckResponse
    assert uvloop.run(ask()) == (statuses.SERVING, statuses.NOT_SERVING)
