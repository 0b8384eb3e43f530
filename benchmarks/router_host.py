"""Measures the CPU time of the router's core for each token, between fake ranks and frontends.

The core is the real one, in a process of its own, with real sockets on both sides. Requests end and
others take their places throughout, so a token's figure includes its share of a request's.
"""

import asyncio
import gc
import logging
import multiprocessing
import random
import tempfile
import time
from argparse import Namespace
from contextlib import AsyncExitStack
from itertools import cycle
from typing import NamedTuple, NoReturn

import numpy as np
import psutil
import uvloop

from benchmarks.loads import Loads
from benchmarks.rounds import print_header, print_row
from paceline.proto.control_pb2 import Chunks, Launch, Limits, RouterRole
from paceline.proto.encoding import channel_address
from paceline.proto.inference_pb2 import GenerateRequest, Logprobs, RankInfo
from paceline.proto.wire_pb2 import (
    HomePlan,
    HomeResult,
    Plan,
    Ready,
    Result,
    SamplingParameters,
    Timings,
)
from paceline.router.client import CoreClient, connect
from paceline.router.core.engine_core import EngineCore
from paceline.router.core.lane import Lane
from paceline.router.errors import RequestError
from paceline.router.link import serve_frontends
from paceline.router.request import Request
from paceline.router.updates import TokenUpdate
from paceline.worker.parallel.channel import Channel

_HOMES, _FRONTENDS, _VOCABULARY, _EOS = 8, 4, 100_000, 0
_BLOCK_ROWS, _MOST_DRAFTS = 16, 15
_LOGPROBS = Logprobs(logprob=-1, top_ids=range(5), top_logprobs=[-2] * 5).SerializeToString()


class _Load(NamedTuple):
    name: str
    streams: int
    prompt: int
    reply: int  # Replies are from half as long as this to half as long again.
    drafts: int = 0  # Each verify has so many, and accepts any number of them.
    logprobs: bool = False


_FEW, _MANY = (_Load("200 in, 200 out", streams, 200, 200) for streams in (64, 8192))
_LOADS = (
    _Load("1,000 tokens in, 1,000 out", 8192, 1000, 1000),
    _MANY,
    _Load("the same, with 3 drafts a step", 8192, 200, 200, drafts=3),
    _Load("the same, with 5 logprobs", 8192, 200, 200, logprobs=True),
    _Load("200 in, 200 out", 512, 200, 200),
    _FEW,
)


def _launch(load: _Load, folder: str) -> Launch:
    """The limits are a GPU's, and the pool holds the running sequences twice over."""
    longest = load.prompt + 2 * load.reply
    limits = Limits(
        ranks=_HOMES,
        block_rows=_BLOCK_ROWS,
        kv_blocks=load.streams // _HOMES * 2 * longest // _BLOCK_ROWS,
        max_num_seqs=load.streams,
        max_num_batched_tokens=4096,
        max_drafts=_MOST_DRAFTS,
        max_waiting=load.streams,
        max_waiting_tokens=load.streams * load.prompt,
        step_seconds=60,
        chunks=Chunks(least_rows=512),
    )
    router = RouterRole(
        scheduling_policy="fcfs", prefix_cache=True, run_ahead=True, pace_prefill=True
    )
    return Launch(runtime_folder=folder, limits=limits, router=router)


def _run_core(encoded: bytes) -> None:
    launch = Launch.FromString(encoded)

    async def serve() -> None:
        core = EngineCore(launch, lambda _: None)
        gc.freeze()
        logging.disable(logging.WARNING)  # The frontends leave with their requests still open.
        frontends = serve_frontends(launch.runtime_folder, core.frontends.connect)
        await asyncio.gather(frontends, core.run_ranks(Lane(launch), lambda: asyncio.sleep(0)))

    uvloop.run(serve())


class _FakeRanks:
    """Answers each plan at once, with random tokens."""

    def __init__(self, load: _Load) -> None:
        self._load, self._random = load, np.random.default_rng(0)
        self._rows, self._limits, self._known = np.zeros((3, load.streams), np.int32)
        self._decodes = np.zeros(load.streams, np.bool_)

    def run(self, encoded: bytes) -> NoReturn:
        launch = Launch.FromString(encoded)
        router = Channel(launch, channel_address(launch, 0), listens=True)
        router.send(Ready(ranks=[RankInfo(kv_cache_tokens=launch.limits.kv_blocks * _BLOCK_ROWS)]))
        while True:
            plan = router.receive(Plan)
            homes = [self._step(*each) for each in enumerate(plan.homes)]
            router.send(Result(step=plan.step, homes=homes, timings=Timings(forward=0.001)))

    def _step(self, home: int, plan: HomePlan) -> HomeResult:
        rows, result = self._rows, HomeResult()
        for new in plan.admissions:
            rows[new.slot], self._known[new.slot] = new.cached_rows, len(new.tokens)
        self._decodes[[*plan.releases, *plan.paused]] = False
        self._decodes[plan.resumed[:]] = True
        for work in plan.work:
            self._limits[work.slot] = work.row_limit
            if work.prefill_rows:
                rows[work.slot] += work.prefill_rows
                tokens = [1] if rows[work.slot] == self._known[work.slot] else []
                result.outcomes.add(slot=work.slot, committed_rows=work.prefill_rows, tokens=tokens)
        slots = home + _HOMES * (self._decodes & (rows < self._limits))[home::_HOMES].nonzero()[0]
        widths = np.minimum(1 + self._load.drafts, self._limits[slots] - rows[slots])
        counts = self._random.integers(1, widths + 1)
        rows[slots] += counts
        ids = self._random.integers(_EOS + 1, _VOCABULARY, counts.sum())
        result.slots, result.widths, result.committed_rows, result.tokens = (
            each.astype("<i4").tobytes() for each in (slots, widths, counts, ids)
        )
        result.logprobs.extend([_LOGPROBS] * len(ids) if self._load.logprobs else [])
        return result


class _Users:
    """Each user sends a new request as soon as its last has ended."""

    def __init__(self, load: _Load) -> None:
        self.tokens = 0
        self._load, self._random = load, random.Random(0)
        self._text = self._random.choices(range(_VOCABULARY), k=1 << 20)

    async def keep_asking(self, client: CoreClient) -> NoReturn:
        load, pick = self._load, self._random.randrange
        length = pick(1, load.reply)  # The first replies end at all times, as later ones will.
        while True:
            start = pick(len(self._text) - load.prompt)
            options = GenerateRequest(
                max_tokens=length, max_drafts=_MOST_DRAFTS, logprobs=5 if load.logprobs else None
            )
            parameters = SamplingParameters(options=options, prompt_length=load.prompt)
            prompt, reservation = self._text[start : start + load.prompt], client.reservation()
            await reservation.hold(1, seeds=0)
            ticket = await reservation.seat(Request(prompt, parameters, stop_ids=frozenset([_EOS])))
            ticket.submit(reader := _Reader(self), time.monotonic())
            await reader.ended
            reservation.release(lambda: None)
            length = pick(load.reply // 2, load.reply * 3 // 2)

    async def wait_for(self, tokens: int) -> None:
        while self.tokens < tokens:
            await asyncio.sleep(0.01)


class _Reader:
    """Counts a reply's tokens."""

    def __init__(self, users: _Users) -> None:
        self.ended, self._users = asyncio.Future[None](), users

    def on_update(self, update: TokenUpdate) -> None:
        self._users.tokens += len(update.tokens)
        if update.ending and not self.ended.done():
            self.ended.set_result(None)

    def on_error(self, error: RequestError) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)

    def on_new_weights(self, fingerprint: str) -> None:
        self.on_error(RequestError("the weights changed"))

    def on_abort(self) -> None:
        self.on_error(RequestError("the server was paused"))


async def _seconds_a_token(load: _Load, launch: Launch, core: psutil.Process) -> float:
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(launch, n)) for n in range(_FRONTENDS)]
        while not all(client.ready for client in clients):
            await asyncio.sleep(0.01)
        users, turns = _Users(load), cycle(clients)
        group = await stack.enter_async_context(asyncio.TaskGroup())
        asking = [group.create_task(users.keep_asking(next(turns))) for _ in range(load.streams)]
        tokens = max(load.streams * 300, 300_000)
        await users.wait_for(tokens // 2)
        first, before = users.tokens, sum(core.cpu_times()[:2])
        await users.wait_for(first + tokens)
        seconds = (sum(core.cpu_times()[:2]) - before) / (users.tokens - first)
        for task in asking:
            task.cancel()
        return float(seconds)


def _measure(load: _Load) -> float:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        encoded = (launch := _launch(load, folder)).SerializeToString()
        core, ranks = (
            spawn.Process(target=run, args=(encoded,)) for run in (_run_core, _FakeRanks(load).run)
        )
        core.start()
        ranks.start()
        try:
            return uvloop.run(_seconds_a_token(load, launch, psutil.Process(core.pid)))
        finally:
            for process in core, ranks:
                process.kill()
                process.join()


class RouterCosts(NamedTuple):
    """A step takes `step` seconds, and `token` more for each of its tokens."""

    step: float
    token: float


def measure_router() -> RouterCosts:
    """Draws a line through the steps of few streams and of many."""
    small, large = (each.streams * _measure(each) for each in (_FEW, _MANY))
    token = (large - small) / (_MANY.streams - _FEW.streams)
    return RouterCosts(small - _FEW.streams * token, token)


def router_host(options: Namespace, loads: Loads) -> None:
    print_header("The router's core", "Streams", "CPU time, µs a token", "Tokens a second")
    for load in _LOADS:
        seconds = _measure(load)
        print_row(load.name, f"{load.streams:,}", f"{seconds * 1e6:.1f}", f"{1 / seconds:,.0f}")
