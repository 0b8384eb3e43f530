"""The shared HTTP layer, under an API whose conventions are not OpenAI's."""

import asyncio

import httpx
import pytest

from paceline.proto.control_pb2 import RouterRole
from paceline.router.errors import Overloaded
from paceline.router.frontend.http.exchange import AdminEndpoint, Endpoint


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


def post(endpoint, headers, body):
    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(endpoint)) as client:
            return await client.post("http://in-process/", headers=headers, content=body)

    return asyncio.run(send())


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
    response = post(Endpoint(RouterRole(api_keys=["k"]), OtherFraming(), handler), headers, body)
    assert (response.status_code, response.text) == (status, text)


@pytest.mark.parametrize(
    ("api_keys", "key", "ordinary", "admin"),
    [
        (["a", "b"], "b", 200, 401),
        (["a", "b"], "root", 200, 200),
        (["a", "b"], "", 401, 401),
        ([], "", 200, 401),
        ([], "root", 200, 200),
    ],
)
def test_the_admin_key_opens_every_route_and_no_other_opens_its_own(api_keys, key, ordinary, admin):
    role = RouterRole(api_keys=api_keys, admin_key="root")
    for kind, status in (Endpoint, ordinary), (AdminEndpoint, admin):
        response = post(kind(role, OtherFraming(), handler), {"x-key": key}, "stream")
        assert response.status_code == status
