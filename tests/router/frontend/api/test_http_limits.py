"""The HTTP port's limits, over real sockets, with the time limits shortened."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import openai
import pytest
import uvloop

from paceline.proto.control_pb2 import RouterRole
from paceline.router.errors import Overloaded
from paceline.router.frontend import ports
from paceline.router.frontend.apis.shared.framing import DONE, OpenAiFraming, as_events
from paceline.router.frontend.http import connection, exchange
from paceline.router.frontend.http.exchange import Endpoint
from paceline.router.frontend.http.server import make_uvicorn
from paceline.router.frontend.off_loop import LARGE_BYTES
from paceline.router.frontend.ports import MAX_HEAD_BYTES

GET = b"GET / HTTP/1.1\r\nHost: x\r\n"
POST = b"POST / HTTP/1.1\r\nHost: x\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE = b"Connection: close\r\n\r\n"


@asynccontextmanager
async def serving(handler):
    """Yields the port, and the codes of the refusals so far."""
    codes, role, framing = [], RouterRole(), OpenAiFraming()

    def refused(name, arrived, error):
        codes.append(error.code)

    server = make_uvicorn(Endpoint(role, framing, handler, None, refused), role, framing, refused)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        async with asyncio.timeout(60):
            yield listener.getsockname()[1], codes
        server.should_exit = True
        await running


def head_of(size):
    return GET + b"X: " + b"a" * (size - len(GET + CLOSE) - 5) + b"\r\n" + CLOSE


CASES = {
    "the longest head": (head_of(MAX_HEAD_BYTES), b"200", None),
    "a byte more": (head_of(MAX_HEAD_BYTES + 1), b"431", "headers_too_large"),
    "a huge header": (head_of(9 << 20), b"431", "headers_too_large"),
    "a huge path": (b"GET /" + b"a" * 99_999, b"431", "headers_too_large"),
    "huge trailers": (CHUNKED + b"0\r\n" + b"X: a\r\n" * 99_999, b"", "headers_too_large"),
    "not HTTP": (b"\x16\x03\x01 hello", b"400", "invalid_request"),
    "a promise of too much": (POST + b"Content-Length: 90000000\r\n" + CLOSE, b"413", "too_large"),
    "too much": (CHUNKED[:-2] + CLOSE + b"100001\r\n" + b"a" * 0x100001, b"413", "too_large"),
    "a long pipeline": ((GET + b"\r\n") * 999, b"", "invalid_request"),
}
UNFINISHED = {
    "silence": (b"", b"", None),
    "half a header": (GET + b"Acc", b"408", "timeout"),
    "half a second request": (GET + b"\r\n" + GET, b"200", "timeout"),
    "half a body": (POST + b"Content-Length: 9\r\n" + CLOSE + b"{", b"408", "timeout"),
}


async def outcome_of(data):
    """The answer's status, and the code of the refusal. The data is there before the server is."""
    async with serving(lambda asked: asked.answer({})) as (port, codes):
        client = socket.create_connection(("127.0.0.1", port))
        client.sendall(data[:1024])
        reader, writer = await asyncio.open_connection(sock=client)
        writer.write(data[1024:])
        (answer,) = await asyncio.gather(reader.read(), return_exceptions=True)
        writer.close()
    return [b"" if isinstance(answer, ConnectionError) else answer[9:12], *(codes or [None])]


async def check_all(cases):
    outcomes = await asyncio.gather(*(outcome_of(data) for data, *_ in cases.values()))
    for (name, (_, *expected)), actual in zip(cases.items(), outcomes, strict=True):
        assert actual == expected, name


def test_each_connection_is_answered_and_closed(monkeypatch, caplog):
    monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 0x100000)
    uvloop.run(check_all(CASES))
    assert not caplog.records


def test_an_unfinished_request_times_out(monkeypatch, caplog):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.001)
    monkeypatch.setattr(exchange, "BODY_SECONDS", 0.001)
    # Unlike uvloop, this loop reads what has arrived before it runs the timers that are due.
    asyncio.run(check_all(UNFINISHED))
    assert not caplog.records


def test_large_bodies_share_a_limit_that_spares_small_ones(monkeypatch):
    monkeypatch.setattr(ports, "MAX_HELD_BYTES", 100_000)

    async def crowd():
        held, release, large = asyncio.Event(), asyncio.Event(), b"a" * 100_000

        async def handler(asked):
            if asked.body == large:
                held.set()
                await release.wait()
            await asked.answer({})

        async with serving(handler) as (port, _), httpx.AsyncClient(trust_env=False) as http:
            url = f"http://127.0.0.1:{port}"
            first = asyncio.create_task(http.post(url, content=large))
            await held.wait()
            answers = [await http.post(url, content=body) for body in (large, b"small")]
            release.set()
            answers += [await first, await http.post(url, content=large)]
        return [each.status_code for each in answers]

    assert uvloop.run(crowd()) == [429, 200, 200, 200]


def test_huge_bodies_leave_room_for_ordinary_ones():
    held = ports.HeldBytes()
    with held.share() as huge, held.share() as another, held.share() as ordinary:
        huge(ports.MAX_HELD_WITH_HUGE)
        with pytest.raises(Overloaded):
            another(LARGE_BYTES + 1)
        ordinary(LARGE_BYTES)


def test_a_body_that_keeps_coming_earns_more_time(monkeypatch):
    monkeypatch.setattr(exchange, "BODY_SECONDS", 0)
    monkeypatch.setattr(exchange, "BODY_BYTES_PER_SECOND", 1)

    async def pieces():
        yield b"a" * 999
        await asyncio.sleep(0.01)
        yield b"b"

    async def post():
        app = Endpoint(RouterRole(), OpenAiFraming(), lambda each: each.answer(len(each.body)))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://in-process/", content=pieces())

    assert asyncio.run(post()).json() == 1000


@pytest.mark.parametrize("started", [True, False])
def test_a_silent_stream_sends_comments_that_the_sdk_skips(started, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)

    async def listen():
        heard = asyncio.Event()

        async def handler(asked):
            heard.clear()
            asked.expect_events()
            if started:
                await asked.stream(b"")
            await heard.wait()
            await asked.end(as_events([{"id": "only"}]) + DONE)

        async with serving(handler) as (port, _), httpx.AsyncClient(trust_env=False) as http:
            url, received = f"http://127.0.0.1:{port}", b""
            async with http.stream("POST", url) as response:
                async for data in response.aiter_bytes():
                    if (received := received + data).count(b": keep-alive\n\n") >= 3:
                        heard.set()
            assert received.endswith(DONE)
            sdk = openai.AsyncOpenAI(base_url=url, api_key="unused", http_client=http)
            stream = await sdk.completions.create(model="", prompt="", stream=True)
            asyncio.get_running_loop().call_later(0.05, heard.set)
            assert [chunk.id async for chunk in stream] == ["only"]

    uvloop.run(listen())
