"""Clients of one real core, both in its process and across sockets."""

import asyncio
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import zmq

from paceline.proto.control_pb2 import CAUSE_RELOAD, Order, Reloaded
from paceline.proto.frontend_pb2 import Batch, Call, News
from paceline.proto.wire_pb2 import Ready
from paceline.router import link
from paceline.router.client import CoreClient, PauseMode, connect
from paceline.router.errors import InvalidRequest, NotReady, Overloaded
from paceline.router.request import fresh_seeds
from paceline.router.updates import Ending
from tests.router.cores import STOP_STRING, Reader, make_launch, metric, plain_reply, running_core
from tests.router.requests import make_request

LONG = make_request([5, 6], max_tokens=99)

on_both_links = pytest.mark.parametrize("direct", [True, False], ids=["direct", "socket"])


@asynccontextmanager
async def server(direct=False, **limits):
    """Its clients are `one`, which may be in the core's process, and `other`, which is not."""
    async with AsyncExitStack() as stack, asyncio.timeout(60):
        folder, reports = stack.enter_context(tempfile.TemporaryDirectory()), asyncio.Queue()
        running = running_core(make_launch(folder, **limits), reports.put_nowait)
        core, lane = await stack.enter_async_context(running)
        listening = asyncio.create_task(link.serve_frontends(folder, core.frontends.connect))
        stack.callback(listening.cancel)

        def join(number):
            return stack.enter_async_context(connect(make_launch(folder), number))

        one = CoreClient(make_launch(), core.frontends.connect) if direct else await join(0)
        yield SimpleNamespace(
            core=core,
            lane=lane,
            one=one,
            other=await join(1),
            join=join,
            folder=folder,
            reports=reports,
            listening=listening,
        )


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def step(rig, times=1):
    """The core hears all that has been said, takes its steps, and is heard in turn."""
    await rig.one.refresh()
    await rig.other.refresh()
    rig.lane.step(times)
    await rig.one.refresh()
    await rig.other.refresh()


@on_both_links
def test_replies_are_plain_and_go_to_their_own_frontend(direct):
    async def check():
        async with server(direct) as rig:
            assert rig.one.limits.kv_blocks == 40
            readers = [
                await Reader(client, make_request([at, 3], n=2, max_tokens=9, max_drafts=3)).start()
                for at, client in enumerate([rig.one, rig.other] * 2)
            ]
            await step(rig, 30)
            for reader in readers:
                tokens, ending = plain_reply(reader.request)
                assert [reader.ticket.tokens(choice) for choice in (0, 1)] == [tokens] * 2
                assert reader.endings == {0: ending, 1: ending}
            await rig.one.refresh()
            counted = b'finished_reason="length",model_name="fake"} 8.0'
            assert counted in await rig.other.render_metrics()

    asyncio.run(check())


@on_both_links
def test_packed_tokens_reach_their_streams_past_one_that_has_ended(direct):
    async def check():
        async with server(direct) as rig:
            kinds = [{"logprobs": 0, "stop": ["x"]}, {}, {"logprobs": 0}]
            requests = [make_request([5], max_tokens=99, **each) for each in kinds]
            stopped, plain, scored = [await Reader(rig.one, each).start() for each in requests]
            streams = np.array([each.ticket.number for each in (stopped, plain, scored)])
            for tokens, now in [([7, STOP_STRING, 8, 9, 10, 11], 1), ([2, 3, 4, 5, 6, 2**31], 2)]:
                logprobs = [b"%d" % token for token in tokens[:3] + tokens[4:]]
                arrays = map(np.array, ([3, 1, 2], [4, 0, 1], tokens))
                rig.core.frontends.send_tokens(0, streams, *arrays, logprobs, now)
            await rig.one.refresh()

            kept = [each.ticket.tokens(0) for each in (stopped, plain, scored)]
            assert kept == [[7, STOP_STRING], [9, 5], [10, 11, 6, 2**31]]
            assert [each.logprobs for each in plain.updates] == [(), ()]
            scores = [score for each in scored.updates for score in each.logprobs]
            assert scores == [b"10", b"11", b"6", b"2147483648"]
            counts = [each.ticket.statistics(0) for each in (stopped, plain, scored)]
            assert [(each.drafted, each.accepted, each.times.last_token) for each in counts] == [
                (4, {1: 1}, 1),
                (0, {}, 2),
                (2, {1: 2}, 2),
            ]

    asyncio.run(check())


@on_both_links
def test_limits_seeds_and_aborts_hold_for_the_whole_server(direct):
    async def check():
        async with server(direct, max_waiting=3, max_waiting_tokens=5) as rig:
            first, second = rig.one.reservation(), rig.other.reservation()
            seeds = await first.hold(1, seeds=2) + await second.hold(1, seeds=1)
            assert seeds == list(islice(fresh_seeds(rig.one.model), 3))
            with pytest.raises(Overloaded, match=r"^2 requests are waiting .*\(--max-waiting\)"):
                await rig.one.reservation().hold(2, seeds=0)
            with pytest.raises(InvalidRequest, match="only 3 may wait"):
                await rig.one.reservation().hold(4, seeds=0)
            await second.seat(make_request([5] * 4))
            with pytest.raises(Overloaded, match=r"^4 prompt tokens .*\(--max-waiting-tokens\)"):
                await first.seat(LONG)
            second.release(lambda: None)
            await rig.other.refresh()
            await first.seat(LONG)

            heard = []
            rig.other.on_abort(lambda tenant, names: heard.append((tenant, *names)))
            await rig.one.abort_everywhere(2, ["a", "b"])
            await rig.other.refresh()
            assert heard == [(2, "a", "b")]

    asyncio.run(check())


@on_both_links
def test_a_pause_and_a_reload_through_one_frontend_hold_for_another(direct):
    async def check():
        async with server(direct) as rig:
            running, seated = await Reader(rig.one, LONG).start(), Reader(rig.one, LONG)
            await step(rig, 2)
            await rig.other.pause(PauseMode.ABORT, clear_cache=True)
            await rig.one.refresh()
            assert (rig.one.is_paused, running.was_aborted) == (True, True)
            assert len(running.ticket.tokens(0)) == 2

            # The reload goes on without the frontend that asked for it.
            await seated.seat()
            before, asking = rig.one.fingerprint, asyncio.create_task(rig.other.reload("new", "v2"))
            assert (await rig.reports.get()).reload.folder == "new"
            rig.other.close()
            with pytest.raises(NotReady):
                await asking
            await until(lambda: metric(rig.core, "paceline:frontends") == 1)
            order = Order(restart={"cause": CAUSE_RELOAD}, model={"digest": "new"})
            rig.core.reloads.note_restart(order)
            rig.core.take_ranks(Ready(ranks=[{"kv_cache_tokens": 160}]))
            rig.core.reloads.finish(Reloaded(success=True))
            # Across a socket, this start crosses the news of the reload.
            seated.ticket.submit(seated, arrived=0)
            await rig.one.refresh()
            assert (rig.one.is_paused, rig.one.weight_version) == (True, "v2")
            assert rig.one.fingerprint != before
            assert seated.fingerprints == ([] if direct else [rig.one.fingerprint])

            await (await rig.join(1)).resume()
            await rig.one.refresh()
            assert not rig.one.is_paused
            assert metric(rig.core, "paceline:frontends_lost_total") == 0

    asyncio.run(check())


@on_both_links
def test_a_request_that_leaves_early_learns_how_far_it_had_got(direct):
    async def check():
        async with server(direct, max_num_batched_tokens=4) as rig:
            reader = await Reader(rig.one, make_request([5] * 20, max_tokens=1)).start()
            await step(rig)
            assert not reader.updates
            (sequence,) = rig.core.scheduler.running
            sequence.preemptions = 3
            reader.release()
            await reader.released.wait()
            assert reader.ticket.statistics(0).preemptions == 3
            assert metric(rig.core, "vllm:request_success_total", finished_reason="abort") == 1

    asyncio.run(check())


@pytest.mark.parametrize("fault", ["closes", "never reads", "is replaced", "talks nonsense"])
def test_a_faulty_frontend_loses_its_own_requests_and_no_others(fault, monkeypatch):
    monkeypatch.setattr(link, "MOST_UNREAD_BYTES", 5000)
    monkeypatch.setattr(link, "REPORT_BYTES", 100)
    monkeypatch.setattr(link, "PROBE_SECONDS", 0.01)

    async def check():
        async with server() as rig:
            bystander = await Reader(rig.one, LONG).start()
            seat = {"ids": [7], "parameters": {"options": {"max_tokens": 40}}}
            calls = [Call(reserve={"choices": 1}), Call(seat=seat), Call(start={})]
            with zmq.Context() as context, context.socket(zmq.DEALER) as faulty:

                def say(*calls, **fields):
                    encoded = [each.SerializeToString() for each in calls]
                    faulty.send(Batch(messages=encoded, **fields).SerializeToString())

                faulty.connect(f"ipc://{rig.folder}/core.socket")
                say(*calls, hello=2)
                await until(lambda: rig.core.room.open_choices == 2)
                await step(rig, 3)
                assert len(rig.core.scheduler.running) == 2
                if fault == "closes":
                    faulty.close(linger=0)
                elif fault == "never reads":
                    say(Call(number=1, question="QUESTION_METRICS"))
                elif fault == "is replaced":
                    await rig.join(2)
                else:
                    say(Call(abort=99))
                await until(lambda: rig.core.room.open_choices == 1)
            assert len(rig.core.scheduler.running) == 1
            assert metric(rig.core, "vllm:request_success_total", finished_reason="abort") == 1
            assert metric(rig.core, "paceline:frontends_lost_total") == 1
            while not bystander.ended:
                await step(rig)
            assert (bystander.ticket.tokens(0), Ending.LENGTH) == plain_reply(LONG)

    asyncio.run(check())


def test_a_frontend_has_time_to_read_one_steps_huge_news(monkeypatch):
    monkeypatch.setattr(link, "MOST_UNREAD_BYTES", 5000)

    async def check():
        async with server() as rig:
            for size in (6000, 1):
                rig.core.frontends.tell_all(News(update={"routed_experts": bytes(size)}))
                await asyncio.sleep(0)
            await rig.one.refresh()
            assert metric(rig.core, "paceline:frontends_lost_total") == 0

    asyncio.run(check())


@pytest.mark.parametrize("says_goodbye", [True, False], ids=["stops", "dies"])
def test_a_frontend_whose_core_is_gone_fails_its_requests(says_goodbye):
    async def check():
        async with server() as rig:
            reader = await Reader(rig.one, LONG).start()
            await step(rig)
            with pytest.MonkeyPatch.context() as patch:
                if not says_goodbye:
                    send = zmq.asyncio.Socket.send_multipart

                    def silent(socket, frames, flags):
                        return send(socket, [b"nobody", b""], flags)

                    patch.setattr(zmq.asyncio.Socket, "send_multipart", silent)
                rig.listening.cancel()
                cause = await rig.one.lost()
            assert cause == f"the router has {'stopped' if says_goodbye else 'gone'}"
            assert (type(reader.error), cause in str(reader.error)) == (NotReady, True)
            assert not rig.one.ready
            reader.release()
            assert reader.released.is_set()
            with pytest.raises(NotReady, match="lost its router"):
                await Reader(rig.one, LONG).start()

    asyncio.run(check())
