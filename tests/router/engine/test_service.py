"""The engine in the caller's own process, over real ranks, with no port."""

import asyncio
import tempfile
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
from paceline.router.core.errors import NotReady
from paceline.router.engine.service import Service
from paceline.router.process import make_engine
from tests.support.rigged_child import RiggedChild

CHAT = [{"role": "user", "content": "The dog"}]
OPTIONS = {"max_tokens": 24, "temperature": 1, "seed": 5, "n": 2, "logprobs": 2}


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
            engine = make_engine(launch)
            service = Service(engine, launch, reports.put_nowait)
            running = asyncio.create_task(service.run(orders.get))
            serving = (await reports.get()).serving
            assert (len(serving.ranks), serving.grpc_address, serving.http_address) == (1, "", "")

            async with engine.serve("1", make_request(CHAT, OPTIONS)) as (generation,):
                deltas = await generation.whole()
            assert [delta.flattened() for delta in deltas] == list(expected.choices)
            assert open_ports() <= ports_before
            assert not open_ports(rank.pid)

            orders.put_nowait(Order(drain_seconds=1))
            assert (await reports.get()).drained
            with pytest.raises(NotReady, match="shutting down"):
                async with engine.serve("2", make_request(CHAT, OPTIONS)):
                    pass
            running.cancel()

    asyncio.run(serve())
