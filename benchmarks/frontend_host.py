"""A frontend's CPU time for each token, by API and by load.

The frontend is a real process, with Granite's tokenizer and template, and it logs as usual. This
process is its clients, on real sockets, and a fake core, on the real link. Each step has one token
for each stream, and waits until the clients have read it, so the frontend merges no tokens. A
figure counts all of the process's threads, and includes the start and the end of each request.
"""

import asyncio
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc
import numpy as np
import uvloop

from benchmarks.frontend_loads import APIS, LOADS, ONE_TOKEN, Load, Request
from benchmarks.loads import Loads
from benchmarks.rounds import print_header, print_row
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.model_source import fetch_description
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.logs import start_logging
from paceline.common.files import DESCRIPTION_FILES
from paceline.proto.control_pb2 import Launch, Report
from paceline.proto.frontend_pb2 import Answer, Call, News, Status, Update
from paceline.proto.inference_pb2 import Logprobs
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.link import Peer, serve_frontends
from paceline.router.messages import write_tokens
from paceline.router.process import run_frontend
from paceline.router.updates import Ending

_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_HOST = "127.0.0.1"
_STREAMS = 64
# A token may make no event, so a step also ends after a silence. Whole replies have only those.
_STREAM_SILENCE_SECONDS, _WHOLE_SILENCE_SECONDS = 0.015, 0.001
_MOST_SECONDS = 120
_LIKELY_IDS = range(100, 5000)


class _FakeCore:
    """Admits every request, and sends the tokens that it is given."""

    def __init__(self) -> None:
        self.streams: list[int] = []
        self.lengths: list[int] = []  # The frontend has ended its choices after so many tokens.
        self._frontend: Peer[News]

    def connect(self, frontend: Peer[News], number: int) -> Peer[Call]:
        self._frontend = frontend
        build = {"version": "0", "revision": "", "quantization": "none"}
        status = Status(health="ok", ready=True, fingerprint="fp_0123456789abcdef", build=build)
        status.kv_blocks = 1 << 10
        frontend.take(News(status=status))
        return self

    def take(self, message: Call) -> None:
        if message.HasField("start"):
            self.streams.append(message.start.prompt)
        if message.HasField("finish"):
            self.lengths.append(message.finish.length)
        if message.number:
            seeds = [random.getrandbits(53) for _ in range(message.reserve.seeds)]
            self._frontend.take(News(answer=Answer(call=message.number, seeds=seeds)))

    def hang_up(self, cause: str) -> None:
        """The clients then fail, and say why."""

    def send(self, token: int, logprobs: list[bytes], *, is_first: bool, is_last: bool) -> None:
        """As from the real core, a stream's first and last tokens each have a message."""
        if is_first or is_last:
            ending = Ending.STOP_ID.value if is_last else 0
            for stream in self.streams:
                update = Update(stream=stream, ids=[token], logprobs=logprobs, ending=ending)
                self._frontend.take(News(update=update))
            return
        ones = np.ones(len(self.streams), np.int64)
        scores, now = logprobs * len(ones), time.monotonic()
        step = write_tokens(np.array(self.streams), ones, 0 * ones, token * ones, scores, now)
        self._frontend.take(News(tokens=step))


class _Clients:
    """Makes requests, and counts the events of their replies without parsing them."""

    def __init__(self, http_port: int, channel: grpc.aio.Channel) -> None:
        self.events = 0
        self._http_port, self._channel = http_port, channel
        self._heard: set[object] = set()  # These clients have read something in this step.
        self._due, self._all_heard = 0, asyncio.Event()

    async def ask(self, request: Request) -> None:
        if request.is_unary:
            await self._channel.unary_unary(request.path, bytes, bytes)(request.body)
        elif request.is_grpc:
            async for _ in self._channel.unary_stream(request.path, bytes, bytes)(request.body):
                self._note(1)
        else:
            await self._post(request)

    async def wait_for(self, clients: int, silence: float) -> None:
        """Returns once so many clients have read something more, or after so long a silence."""
        self._due, self._heard, before = clients, set(), None
        self._all_heard.clear()
        while not self._all_heard.is_set() and self.events != before:
            before = self.events
            with suppress(TimeoutError):
                await asyncio.wait_for(self._all_heard.wait(), silence)

    async def _post(self, request: Request) -> None:
        reader, writer = await asyncio.open_connection(_HOST, self._http_port)
        head = f"POST {request.path} HTTP/1.1\r\nHost: {_HOST}\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(request.body)}\r\n\r\n".encode() + request.body)
        if b" 200 " not in await reader.readline():
            raise RuntimeError(f"{request.path} refused a request: {await reader.read()!r}")
        while data := await reader.read(1 << 20):
            self._note(data.count(b"data: "))
        writer.close()

    def _note(self, events: int) -> None:
        self.events += events
        self._heard.add(asyncio.current_task())
        if len(self._heard) == self._due:
            self._all_heard.set()


class _Cost(NamedTuple):
    """Both are for each token."""

    seconds: float
    events: float


class _Rig:
    """Runs loads through one frontend. `clock` gives its CPU time whenever it is asked."""

    def __init__(
        self, launch: Launch, clock: Connection, core: _FakeCore, clients: _Clients
    ) -> None:
        self._clock, self._core, self._clients = clock, core, clients
        self._tokenizer, self._end = Tokenizer(Path(launch.model.folder)), launch.model.eos_ids[0]

    async def measure(self, request: Request, load: Load, streams: int, silence: float) -> _Cost:
        tokens = [*self._tokenizer.encode(load.reply, add_bos=False), self._end]
        seconds, events = self._cpu_seconds(), self._clients.events
        self._core.streams, self._core.lengths = [], []
        async with asyncio.timeout(_MOST_SECONDS), asyncio.TaskGroup() as tasks:
            for _ in range(streams):
                tasks.create_task(self._clients.ask(request))
            while len(self._core.streams) < streams:
                await asyncio.sleep(silence)
            await self._clients.wait_for(streams, silence)  # Some APIs open with an event.
            for made, token in enumerate(tokens, 1):
                scores = _logprobs(token, load.logprobs)
                self._core.send(token, scores, is_first=made == 1, is_last=made == len(tokens))
                await self._clients.wait_for(streams, silence)
        await asyncio.sleep(_STREAM_SILENCE_SECONDS)  # The frontend frees the last requests.
        if self._core.lengths != streams * [len(tokens)]:
            raise RuntimeError(f"{request.path} did not read all the tokens of {load.name!r}")
        count = streams * len(tokens)
        return _Cost(
            (self._cpu_seconds() - seconds) / count, (self._clients.events - events) / count
        )

    def _cpu_seconds(self) -> float:
        self._clock.send(None)
        return float(self._clock.recv())


def _logprobs(token: int, count: int | None) -> list[bytes]:
    """Returns a token's encoded entry, if any. A token always has the same rivals."""
    if count is None:
        return []
    draw = random.Random(token)
    ids = [token, *draw.sample(_LIKELY_IDS, count - 1)]
    best = sorted((-draw.expovariate(0.2) for _ in ids), reverse=True)
    entry = Logprobs(token_id=token, logprob=best[0], top_ids=ids, top_logprobs=best)
    return [entry.SerializeToString()]


def _serve(encoded_launch: bytes, http: socket.socket, clock: Connection) -> None:
    """Is the frontend's process. Its thread for orders tells the time, and its log goes nowhere."""

    def report(message: Report) -> None:
        if message.listening:
            clock.send(None)

    def tell_time() -> NoReturn:
        while True:
            clock.recv()
            clock.send(time.process_time())

    launch = Launch.FromString(encoded_launch)
    launch.router.http_socket = http.detach()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    start_logging("frontend", launch.logging)
    run_frontend(launch, report, tell_time)


def _plan(folder: Path) -> Launch:
    """Granite does not think, so two of its unused tokens are respelled as the markers for that."""
    source = fetch_description(_GRANITE)
    for name in (name for name in DESCRIPTION_FILES if (source / name).exists()):
        text = (source / name).read_text()
        text = text.replace("<fim_prefix>", "<think>").replace("<fim_middle>", "</think>")
        (folder / name).write_text(text)
    flags: dict[str, Any] = {"device": "cpu", "load_format": "dummy", "kv_cache_tokens": 1 << 14}
    launch = plan_launches(str(folder), Settings(host=_HOST, **flags))[0]
    launch.runtime_folder = str(folder)
    launch.router.frontend_processes, launch.frontend.index = 1, 0
    return launch


@contextmanager
def _frontend(launch: Launch) -> Iterator[Connection]:
    """Starts it on free ports, which it writes into `launch`. Yields the way to its clock."""
    with socket.create_server((_HOST, 0)) as unused:
        launch.router.grpc_port = unused.getsockname()[1]
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with socket.create_server((_HOST, 0)) as http, theirs:
        launch.router.http_port = http.getsockname()[1]
        process = context.Process(target=_serve, args=(launch.SerializeToString(), http, theirs))
        process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


async def _print_table(launch: Launch, clock: Connection, streams: int) -> None:
    core = _FakeCore()
    link = asyncio.create_task(serve_frontends(launch.runtime_folder, core.connect))
    await asyncio.to_thread(clock.recv)
    address, direct = f"{_HOST}:{launch.router.grpc_port}", [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(address, direct) as channel:
        await channel.channel_ready()
        rig = _Rig(launch, clock, core, _Clients(launch.router.http_port, channel))

        async def cell(request: Request | None, load: Load, stream: bool) -> str:
            if request is None:
                return "-"
            silence = _STREAM_SILENCE_SECONDS if stream else _WHOLE_SILENCE_SECONDS
            if stream:  # One stream fills the caches, for the unstreamed replies too.
                await rig.measure(request, load, 1, _WHOLE_SILENCE_SECONDS)
            cost = await rig.measure(request, load, streams, silence)
            if load is ONE_TOKEN:
                return f"{cost.seconds * 1e6:.0f}"
            return f"{cost.seconds * 1e6:.1f}" + (f" ({cost.events:.2f})" if stream else "")

        loads = (ONE_TOKEN, *LOADS)
        print_header(f"{streams} streams: µs (and events) a token", *(each.name for each in loads))
        for name, ask in APIS.items():
            for stream in (True, False):
                cells = [await cell(ask(load, stream), load, stream) for load in loads]
                print_row(f"{name}, {'streamed' if stream else 'whole'}", *cells)
    link.cancel()


def print_costs(streams: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        launch = _plan(Path(folder))
        with _frontend(launch) as clock:
            uvloop.run(_print_table(launch, clock, streams))


def frontend_host(options: Namespace, loads: Loads) -> None:
    print_costs(_STREAMS)
