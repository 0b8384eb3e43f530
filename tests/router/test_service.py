"""The engine in the caller's own process, over real ranks, with no port."""

import asyncio
import logging
import tempfile
import time
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.cluster.requests import make_request
from paceline.cluster.supervisor.children import Children
from paceline.proto.control_pb2 import Order
from paceline.router.errors import InvalidRequest, NotReady, Overloaded
from paceline.router.frontend.server import Frontend
from paceline.router.request import Caller
from paceline.router.service import Service
from tests.router.requests import make_engine
from tests.support.rigged_child import RiggedChild

CHAT = [{"role": "user", "content": "The dog"}]
OPTIONS = {"max_tokens": 24, "temperature": 1, "seed": 5, "n": 2, "logprobs": 2}


def caller(name):
    return Caller(name, time.monotonic(), tenant=0)


def open_ports(pid=None):
    sockets = psutil.Process(pid).net_connections()
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


@asynccontextmanager
async def ranks_without_a_router(model):
    """Yields the router's launch, and the rank's process."""
    launch, rank = plan_launches(str(model), Settings(device="cpu", ranks=1, kv_cache_tokens=1024))
    with tempfile.TemporaryDirectory() as folder:
        launch.runtime_folder = rank.runtime_folder = folder
        (Path(folder) / "scripts").write_text("[]")
        children = Children(partial(RiggedChild, folder, ""))
        children.start(rank)
        try:
            yield launch, children.all[0].process
        finally:
            children.kill()


def test_the_engine_serves_and_drains_without_a_port(granite, plain):
    expected, ports_before = plain.client.generate(CHAT, **OPTIONS), open_ports()

    async def serve():
        reports, orders = asyncio.Queue(), asyncio.Queue()
        async with ranks_without_a_router(granite) as (launch, rank), asyncio.timeout(120):
            core, engine = make_engine(launch, reports.put_nowait)
            frontend = Frontend(engine, [], reports.put_nowait)
            service = Service(core, frontend, launch, reports.put_nowait)
            running = asyncio.create_task(service.run(orders.get))
            serving = (await reports.get()).serving
            assert (len(serving.ranks), serving.grpc_address, serving.http_address) == (1, "", "")

            async with engine.serve(caller("chat"), make_request(CHAT, OPTIONS)) as (generation,):
                deltas = await generation.whole()
            assert [delta.flattened() for delta in deltas] == list(expected.choices)
            assert open_ports() <= ports_before
            assert not open_ports(rank.pid)

            orders.put_nowait(Order(drain_seconds=1))
            assert (await reports.get()).drained
            with pytest.raises(NotReady, match="shutting down"):
                async with engine.serve(caller("chat"), make_request(CHAT, OPTIONS)):
                    pass
            running.cancel()

    asyncio.run(serve())


def test_the_queues_limits_and_a_requests_line(granite, caplog):
    caplog.set_level(logging.INFO, "paceline")
    long = {"max_tokens": 480, "ignore_eos": True, "seed": 9, "max_drafts": 0}

    async def serve():
        reports = asyncio.Queue()
        async with ranks_without_a_router(granite) as (launch, rank), asyncio.timeout(120):
            launch.limits.max_waiting, launch.limits.max_waiting_tokens = 4, 100
            core, engine = make_engine(launch, reports.put_nowait)
            frontend = Frontend(engine, [], reports.put_nowait)
            service = Service(core, frontend, launch, reports.put_nowait)
            running = asyncio.create_task(service.run(asyncio.Queue().get))
            while not (await reports.get()).HasField("serving"):
                pass

            async def ask(name, prompt, **options):
                async with engine.serve(caller(name), make_request(prompt, options)) as (
                    generation,
                ):
                    await generation.whole()

            # Three of these outgrow the pool.
            await asyncio.gather(*(ask(f"long-{at}", [5 + at] * 20, **long) for at in range(3)))
            await ask("cold", [9] * 40, max_tokens=1)
            await ask("cached", [9] * 40, max_tokens=1)

            async with engine.serve(caller("holder"), make_request([5] * 30, {"n": 3})):
                for prompt, choices, error, flag in [
                    ([5], 2, Overloaded, "--max-waiting"),
                    ([5], 5, InvalidRequest, "--max-waiting"),
                    ([5] * 101, 1, InvalidRequest, "--max-waiting-tokens"),
                ]:
                    with pytest.raises(error, match=rf"\({flag}\)"):
                        await ask("refused", prompt, n=choices)
            psutil.Process(rank.pid).suspend()
            async with engine.serve(caller("holder"), make_request([5] * 30, {"n": 3})):
                with pytest.raises(Overloaded, match="--max-waiting-tokens"):
                    await ask("refused", [5] * 41)
            running.cancel()

    asyncio.run(serve())
    lines = {each.request_id: each for each in caplog.records if hasattr(each, "request_id")}
    longs = [lines[f"long-{at}"] for at in range(3)]
    assert {bool(each.preemptions) for each in longs} == {False, True}
    for line in longs:
        assert (line.finish_reason, line.seed, line.completion_tokens) == ("length", 9, 480)
        assert bool(line.paused_seconds) == bool(line.preemptions)
        assert 0 <= line.queued_seconds <= line.first_token_seconds < line.seconds
    assert (lines["cold"].cached_tokens, lines["cached"].cached_tokens) == (0, 32)
    assert lines["holder"].outcome == "cancelled"
    assert not hasattr(lines["holder"], "first_token_seconds")
