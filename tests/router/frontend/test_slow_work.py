import asyncio
import threading

import pytest

from paceline.router.errors import Overloaded, TooLarge
from paceline.router.frontend import off_loop as slow_work
from paceline.router.frontend.off_loop import TimedOffLoop, checkpoint


class Endless:
    def __init__(self):
        self.is_slow, self.ended = threading.Event(), threading.Event()

    def __call__(self):
        on_its_own_thread = threading.current_thread().name.startswith("slow")
        try:
            while True:
                if on_its_own_thread:
                    self.is_slow.set()
                checkpoint()
        finally:
            if on_its_own_thread:
                self.ended.set()


def finite():
    for _ in range(100_000):
        checkpoint()
    return threading.current_thread().name


async def happened(events):
    return all([await asyncio.to_thread(each.wait, 60) for each in events])


def test_endless_work_holds_up_nobody_and_ends_when_its_caller_leaves(monkeypatch):
    monkeypatch.setattr(slow_work, "_USUAL_SECONDS", 0.001)

    async def crowd():
        off_loop, endless = TimedOffLoop(), [Endless() for _ in range(8)]
        callers = [asyncio.ensure_future(off_loop(each)) for each in endless]
        try:
            assert await happened(each.is_slow for each in endless)
            assert await asyncio.wait_for(off_loop(lambda: "quick"), 60) == "quick"
            assert (await asyncio.wait_for(off_loop(finite), 120)).startswith("slow")
            assert not any(each.ended.is_set() for each in endless)
        finally:
            for caller in callers:
                caller.cancel()
        assert await happened(each.ended for each in endless)

    asyncio.run(crowd())


def test_slow_work_is_limited_in_number_and_in_time(monkeypatch):
    monkeypatch.setattr(slow_work, "MAX_SLOW_JOBS", 1)

    async def crowd():
        off_loop, first = TimedOffLoop(), Endless()
        caller = asyncio.ensure_future(off_loop(first))
        assert await happened([first.is_slow])
        with pytest.raises(Overloaded, match="1 slow chats"):
            await off_loop(Endless())
        monkeypatch.setattr(slow_work, "MAX_SECONDS", 0)
        with pytest.raises(TooLarge, match="took over 0 seconds"):
            await caller

    asyncio.run(crowd())
