"""A real core over fake ranks, and frontends that see only ids."""

import asyncio
import random
from collections import deque
from contextlib import asynccontextmanager

from prometheus_client.parser import text_string_to_metric_families

from paceline.proto.control_pb2 import Launch
from paceline.proto.wire_pb2 import Ready
from paceline.router.core.engine_core import EngineCore
from paceline.router.updates import Ending
from tests.router.core.scheduling.fakes import BLOCK, FakeRanks, make_limits, plain_tokens

STOP_STRING = 1  # A frontend reads this token as the end of a stop string.


def make_launch(folder="", **limits):
    """Each process has its own, so make one for the core and one for each frontend."""
    limits = {"max_waiting": 999, "max_waiting_tokens": 9999, "kv_blocks": 0, **limits}
    return Launch(
        runtime_folder=str(folder),
        model={"name": "fake", "seed": 7},
        limits=make_limits(**limits),
        router={"scheduling_policy": "fcfs", "prefix_cache": True, "run_ahead": True},
    )


class FakeLane:
    """It stands for a lane and its ranks, and plans or steps when it is told to."""

    def __init__(self, limits, rng, kv_blocks):
        self.running, self.plans = asyncio.Event(), deque()
        self._ranks, self._kv_blocks = FakeRanks(limits, rng), kv_blocks

    async def wait_for_ranks(self):
        return Ready(ranks=[{"kv_cache_tokens": self._kv_blocks * BLOCK}])

    async def run(self, scheduler, wakeup, on_settled):
        self._scheduler, self._on_settled = scheduler, on_settled
        self.running.set()
        await asyncio.Future()

    def close(self):
        pass

    def plan(self):
        if plan := self._scheduler.plan():
            self.plans.append(plan)

    def settle(self):
        if self.plans:
            result = self._ranks.step(self.plans.popleft())
            self._on_settled(result, self._scheduler.settle(result))

    def step(self, times=1):
        for _ in range(times):
            self.plan()
            self.settle()


@asynccontextmanager
async def running_core(launch, report=lambda _: None, seed=0, kv_blocks=40):
    core = EngineCore(launch, report)
    lane = FakeLane(launch.limits, random.Random(seed), kv_blocks)
    running = asyncio.create_task(core.run_ranks(lane, lambda: asyncio.sleep(0)))
    await lane.running.wait()
    try:
        yield core, lane
    finally:
        running.cancel()


def metric(core, name, **labels):
    families = text_string_to_metric_families(core.metrics.render().decode())
    samples = (each for family in families for each in family.samples if each.name == name)
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def plain_reply(request):
    """Returns the tokens that a frontend should keep, and their ending."""
    tokens = plain_tokens(request)[len(request.prompt) :]
    if request.options.stop and STOP_STRING in tokens:
        return tokens[: tokens.index(STOP_STRING) + 1], Ending.STOP_STRING
    return tokens, Ending.STOP_ID if tokens[-1] in request.stop_ids else Ending.LENGTH


class Reader:
    """Asks for one prompt, and listens as a generation does."""

    def __init__(self, client, request):
        self.request, self.reservation, self.ticket = request, client.reservation(), None
        self.endings, self.updates, self.fingerprints = {}, [], []
        self.error, self.was_aborted, self.released = None, False, asyncio.Event()
        self.choices = len(request.choices())

    @property
    def ended(self):
        return bool(self.error) or self.was_aborted or len(self.endings) == self.choices

    async def seat(self):
        await self.reservation.hold(self.choices, seeds=0)
        self.ticket = await self.reservation.seat(self.request)
        return self

    async def start(self):
        await self.seat()
        self.ticket.submit(self, arrived=0)
        return self

    def release(self):
        self.reservation.release(self.released.set)

    def on_update(self, update):
        assert update.choice not in self.endings
        self.updates.append(update)
        if self.request.options.stop and STOP_STRING in update.tokens:
            length = self.ticket.tokens(update.choice).index(STOP_STRING) + 1
            self.ticket.trim(update.choice, length, Ending.STOP_STRING)
            self.endings[update.choice] = Ending.STOP_STRING
        elif update.ending:
            self.endings[update.choice] = update.ending

    def on_new_weights(self, fingerprint):
        self.fingerprints.append(fingerprint)

    def on_abort(self):
        self.was_aborted = True

    def on_error(self, error):
        self.error = error
