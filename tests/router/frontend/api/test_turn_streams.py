"""Streams of Responses and Messages on an engine that takes no steps."""

import asyncio
import json

import httpx
import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import RouterRole
from paceline.router.frontend.apis.anthropic.routes import AnthropicApi
from paceline.router.frontend.apis.responses.routes import ResponsesApi
from paceline.router.frontend.early_http import EarlyHttp
from paceline.router.frontend.http import exchange
from tests.router.requests import make_engine, pretend_ranks

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def silent_then_cut(granite, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    launch = plan_launches(str(granite), Settings(device="cpu", kv_cache_tokens=512))[0]

    async def events(kind, body):
        core, engine = make_engine(launch)
        pretend_ranks(core)
        api, sent, waited = kind(engine), [], asyncio.Event()
        request = asyncio.Queue()
        request.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            sent.append(message.get("body", b""))
            if len(sent) == 5:
                waited.set()

        endpoint = exchange.Endpoint(launch.router, api.framing, api.routes()[0][2])
        serving = asyncio.ensure_future(endpoint({"headers": []}, request.get, send))
        await asyncio.wait_for(waited.wait(), 30)
        await core.drain(0)
        await serving
        blocks = b"".join(sent).split(b"\n\n")[:-1]
        return [json.loads(block.partition(b"\ndata: ")[2]) for block in blocks]

    return lambda kind, **body: asyncio.run(events(kind, {**body, "stream": True}))


def test_a_response_is_kept_alive_by_events_and_fails_as_a_response(silent_then_cut):
    events = silent_then_cut(ResponsesApi, input=HELLO)
    _, *waiting, error, failed = events
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert len(waiting) > 2
    assert {each["type"] for each in waiting} == {"response.in_progress"}
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert error["code"] == failed["response"]["error"]["code"] == "not_ready"


def test_a_message_is_kept_alive_by_pings_and_ends_with_its_error(silent_then_cut):
    start, *waiting, error = silent_then_cut(AnthropicApi, messages=HELLO)
    assert (start["type"], {each["type"] for each in waiting}) == ("message_start", {"ping"})
    assert (error["type"], error["error"]["type"]) == ("error", "overloaded_error")


def test_the_port_answers_in_anthropics_shape_while_the_model_downloads():
    with EarlyHttp(RouterRole(host="127.0.0.1")) as early:
        response = httpx.post(f"http://{early.address}/v1/messages", json={}, trust_env=False)
    assert (response.status_code, response.json()["error"]["type"]) == (503, "overloaded_error")
