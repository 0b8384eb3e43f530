"""The router's side of one incarnation's step loop: plans out, results in, and their deadline."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

import zmq
import zmq.asyncio

from paceline.common.errors import WireError
from paceline.proto.control_pb2 import Launch
from paceline.proto.encoding import WireEnd, channel_address
from paceline.proto.wire_pb2 import Ready, Result
from paceline.router.core.scheduling.scheduler import Scheduler, Settled

OnSettled = Callable[[Result, Settled], None]


class Lane:
    """The channel to one incarnation's rank 0."""

    def __init__(self, launch: Launch) -> None:
        self._step_seconds = launch.limits.step_seconds
        self._wire = WireEnd(launch.incarnation)
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self._socket.connect(channel_address(launch, 0))
        self._in_flight, self._step_started = 0, 0.0

    def close(self) -> None:
        self._socket.close(linger=0)

    async def wait_for_ranks(self) -> Ready:
        return self._wire.decode(await self._socket.recv(), Ready)

    async def run(self, scheduler: Scheduler, wakeup: asyncio.Event, on_settled: OnSettled) -> None:
        """Runs steps until the ranks miss a deadline or break the protocol, which raises WireError.

        `wakeup` says that the scheduler may have a new plan.
        """
        wakeup.set()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send_plans(scheduler, wakeup))
                tasks.create_task(self._settle_results(scheduler, wakeup, on_settled))
                tasks.create_task(self._watch())
        except* WireError as errors:
            raise errors.exceptions[0] from None

    async def _send_plans(self, scheduler: Scheduler, wakeup: asyncio.Event) -> NoReturn:
        while True:
            await wakeup.wait()
            wakeup.clear()
            while plan := scheduler.plan(now := time.monotonic()):
                if not self._in_flight:
                    self._step_started = now
                self._in_flight += 1
                await self._socket.send(self._wire.encode(plan))

    async def _settle_results(
        self, scheduler: Scheduler, wakeup: asyncio.Event, on_settled: OnSettled
    ) -> NoReturn:
        while True:
            result = self._wire.decode(await self._socket.recv(), Result)
            self._in_flight, self._step_started = self._in_flight - 1, time.monotonic()
            news = scheduler.settle(result, self._step_started)
            wakeup.set()  # It comes before the readers are woken, so the next plan leaves first.
            on_settled(result, news)

    async def _watch(self) -> NoReturn:
        while not self._in_flight or time.monotonic() < self._step_started + self._step_seconds:
            await asyncio.sleep(min(self._step_seconds / 4, 1))
        raise WireError(f"a step took over {self._step_seconds:g} s (--step-timeout)")
