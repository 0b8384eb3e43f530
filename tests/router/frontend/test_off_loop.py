import asyncio
import threading

import pytest

from paceline.router.errors import Overloaded, TooLarge
from paceline.router.frontend import off_loop
from paceline.router.frontend.off_loop import OffLoop, checkpoint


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
    monkeypatch.setattr(off_loop, "USUAL_SECONDS", 0.001)

    async def crowd():
        run, endless = OffLoop(), [Endless() for _ in range(8)]
        callers = [asyncio.ensure_future(run(each)) for each in endless]
        try:
            assert await happened(each.is_slow for each in endless)
            assert await asyncio.wait_for(run(lambda: "quick"), 60) == "quick"
            assert (await asyncio.wait_for(run(finite), 120)).startswith("slow")
            assert not any(each.ended.is_set() for each in endless)
        finally:
            for caller in callers:
                caller.cancel()
        assert await happened(each.ended for each in endless)

    asyncio.run(crowd())


def test_slow_work_is_limited_in_number_and_in_time(monkeypatch):
    monkeypatch.setattr(off_loop, "MAX_SLOW_JOBS", 1)

    async def crowd():
        run, first = OffLoop(), Endless()
        caller = asyncio.ensure_future(run(first))
        assert await happened([first.is_slow])
        with pytest.raises(Overloaded, match="1 slow chats"):
            await run(Endless())
        monkeypatch.setattr(off_loop, "MAX_SECONDS", 0)
        with pytest.raises(TooLarge, match="took over 0 seconds"):
            await caller

    asyncio.run(crowd())


def test_smaller_work_never_waits_behind_larger():
    async def crowd():
        run, release, stuck = OffLoop(), threading.Event(), []
        try:
            for size in (8_000_000, 200_000):
                assert await asyncio.wait_for(run(lambda: "done", size), 60) == "done"
                stuck += [asyncio.ensure_future(run(release.wait, size)) for _ in range(16)]
                await asyncio.sleep(0)
            assert await asyncio.wait_for(run(lambda: "done", 500), 60) == "done"
            assert not any(each.done() for each in stuck)
        finally:
            release.set()
        await asyncio.gather(*stuck)

    asyncio.run(crowd())
