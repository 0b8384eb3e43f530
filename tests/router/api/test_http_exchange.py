"""The shared HTTP layer, under an API whose conventions are not OpenAI's."""

import asyncio

import httpx
import pytest

from paceline.proto.control_pb2 import RouterRole
from paceline.router.api.http_exchange import Endpoint
from paceline.router.core.errors import Overloaded


class OtherFraming:
    wrong_key = "send x-key"

    def key_in(self, headers):
        return headers.get("x-key", "")

    def error_body(self, error):
        return {"why": error.message}

    def error_events(self, error):
        return f"event: error\ndata: {error.code}\n\n".encode()


async def handler(exchange):
    if b"stream" in exchange.body:
        await exchange.stream(b"event: a\n\n")
    if b"fail" in exchange.body:
        raise Overloaded("full")
    await exchange.end()


@pytest.mark.parametrize(
    ("headers", "body", "status", "text"),
    [
        ({"x-key": "k"}, "stream", 200, "event: a\n\n"),
        ({"x-key": "k"}, "stream, fail", 200, "event: a\n\nevent: error\ndata: overloaded\n\n"),
        ({"x-key": "k"}, "fail", 429, '{"why":"full"}'),
        ({"x-key": "wrong"}, "stream", 401, '{"why":"send x-key"}'),
        ({"authorization": "Bearer k"}, "stream", 401, '{"why":"send x-key"}'),
    ],
)
def test_the_key_errors_and_the_streams_end_are_the_apis_own(headers, body, status, text):
    async def post():
        transport = httpx.ASGITransport(
            Endpoint(RouterRole(api_keys=["k"]), OtherFraming(), handler)
        )
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post("http://in-process/", headers=headers, content=body)

    response = asyncio.run(post())
    assert (response.status_code, response.text) == (status, text)
