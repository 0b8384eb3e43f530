import asyncio
import threading

from paceline.router.frontend.off_loop import OffLoop


def test_smaller_work_never_waits_behind_larger():
    async def crowd():
        off_loop, release, stuck = OffLoop(), threading.Event(), []
        try:
            for size in (8_000_000, 200_000):
                assert await asyncio.wait_for(off_loop(lambda: "done", size), 60) == "done"
                stuck += [asyncio.ensure_future(off_loop(release.wait, size)) for _ in range(16)]
                await asyncio.sleep(0)
            assert await asyncio.wait_for(off_loop(lambda: "done", 500), 60) == "done"
            assert not any(each.done() for each in stuck)
        finally:
            release.set()
        await asyncio.gather(*stuck)

    asyncio.run(crowd())
