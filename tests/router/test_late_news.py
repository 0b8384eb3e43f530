"""Seeded runs of a core and its frontends, over links that are late and sometimes break."""

import asyncio
import random
import re
from collections import Counter, deque

import pytest

from paceline.router.client import CoreClient
from paceline.router.core import roll_calls
from paceline.router.errors import NotReady, Overloaded
from paceline.router.updates import Ending
from tests.router.core.scheduling.fakes import STOP
from tests.router.cores import Reader, make_launch, metric, plain_reply, running_core
from tests.router.requests import make_request

LIMITS = {"max_waiting": 8, "max_waiting_tokens": 90, "ranks": 2}


class LateLink:
    """Holds one direction's messages until it is told to pass some on."""

    def __init__(self, peer):
        self.peer, self.held = peer, deque()

    def take(self, message):
        self.held.append(type(message).FromString(message.SerializeToString()))

    def hang_up(self, cause):
        pass

    def pass_on(self, most):
        for _ in range(min(most, len(self.held))):
            self.peer.take(self.held.popleft())


class LateFrontend:
    def __init__(self, core, number):
        self._core, self.number = core, number
        self.client = CoreClient(make_launch(**LIMITS), self._connect)

    def _connect(self, frontend):
        self.news = LateLink(frontend)
        self.calls = LateLink(self._core.frontends.connect(self.news, self.number))
        return self.calls

    def die(self):
        """As on a socket, what it has sent still arrives, and what it has not read is lost."""
        self.calls.pass_on(len(self.calls.held))
        self.calls.peer.hang_up("it died")
        self.news.peer.hang_up("it died")


async def read(client, request, rng, seen):
    """Reads a reply to its end, or leaves early, and counts what the core should count."""
    reader, patience = Reader(client, request), rng.choice([30, 10**9, 10**9, 10**9])
    try:
        await reader.start()
    except (Overloaded, NotReady) as error:
        seen[error.code] += 1
        reader.release()
        return
    was_heard = not reader.ended
    while not reader.ended and (patience := patience - 1):
        await asyncio.sleep(0)
    reader.release()
    await reader.released.wait()
    tokens, ending = plain_reply(request)
    for choice in range(reader.choices):
        kept, statistics = reader.ticket.tokens(choice), reader.ticket.statistics(choice)
        assert kept == tokens[: len(kept)]
        steps = [each for each in reader.updates if each.choice == choice]
        assert statistics.drafted == sum(each.drafted for each in steps)
        # A step's first token is sampled, and each of the others is an accepted draft.
        accepted = sum(drafts * count for drafts, count in statistics.accepted.items())
        assert accepted == len(kept) - len(steps)
        if choice in reader.endings:
            assert (kept, reader.endings[choice]) == (tokens, ending)
            seen["length" if ending is Ending.LENGTH else "stop"] += 1
            seen["tokens"] += len(kept)
        elif was_heard:
            seen["abort"] += 1
    assert not reader.error or "it died" in str(reader.error)


def make_random_request(rng):
    prompt = rng.choices(range(2, 6), k=rng.randint(1, 12))
    options = {"max_tokens": rng.randint(1, 30), "max_drafts": rng.choice([0, 5])}
    stop = rng.choice([[], ["a stop string"]])
    return make_request(prompt, [STOP], n=rng.choice([1, 1, 3]), stop=stop, **options)


def note_late_stop(core, frontend, seen):
    """Counts how the sequence stands in the core when the frontend's next call trims it."""
    call = frontend.calls.held[0]
    if call.finish.ending == Ending.STOP_STRING.value:
        for sequence, job in core.room.job_of.items():
            place = job.number, sequence.request.choice, sequence.frontend
            if place == (call.finish.prompt, call.finish.choice, frontend.number):
                seen["ran on"] += sequence.generated > call.finish.length
                seen["had ended"] += sequence.output.ended


async def simulate(seed):
    rng, seen, readers, arrivals = random.Random(seed), Counter(), [], 40
    async with running_core(make_launch(**LIMITS), seed=seed, kv_blocks=12) as (core, lane):
        frontends = [LateFrontend(core, number) for number in range(3)]
        while arrivals or core.room.open_choices or not all(each.done() for each in readers):
            action, frontend = rng.random(), rng.choice(frontends)
            if action < 0.04 and arrivals:
                arrivals -= 1
                reading = read(frontend.client, make_random_request(rng), rng, seen)
                readers.append(asyncio.create_task(reading))
            elif action < 0.045 and seed % 2:
                frontend.die()
                seen["lost"] += 1
                frontends[frontend.number] = LateFrontend(core, frontend.number)
            elif action < 0.3:
                frontend.news.pass_on(rng.randint(1, 9))
            elif action < 0.55:
                for _ in range(min(rng.randint(1, 9), len(frontend.calls.held))):
                    note_late_stop(core, frontend, seen)
                    frontend.calls.pass_on(1)
            else:
                rng.choice([lane.plan, lane.settle])()
            await asyncio.sleep(0)
            unstarted = [each for each in core.room.job_of if each.cached_tokens is None]
            assert core.room.tokens == sum(len(each.request.prompt) for each in unstarted) <= 90
        await asyncio.gather(*readers)
        for frontend in frontends:
            frontend.calls.pass_on(len(frontend.calls.held))
        load = core.scheduler.load()
        assert (load.running, load.waiting, load.kv_usage, core.room.job_of) == (0, 0, 0, {})
        for reason in ("stop", "length", "abort", "error"):
            name = "vllm:request_success_total"
            assert metric(core, name, finished_reason=reason) == seen[reason]
        assert metric(core, "vllm:request_generation_tokens_sum") == seen["tokens"]
        assert metric(core, "paceline:frontends_lost_total") == seen["lost"]
    return seen


def test_late_stops_and_lost_frontends_change_no_reply_and_leak_nothing(monkeypatch):
    monkeypatch.setattr(roll_calls, "MOST_SECONDS", 600)  # The runs must not depend on the clock.
    seen = sum((asyncio.run(simulate(seed)) for seed in range(16)), Counter())
    for event in ("ran on", "had ended", "lost", "abort", "length", "overloaded"):
        assert seen[event] > 9, event


@pytest.mark.parametrize("is_frozen", [False, True], ids=["late", "frozen"])
def test_a_place_that_another_frontend_has_freed_is_not_refused(is_frozen, monkeypatch):
    monkeypatch.setattr(roll_calls, "MOST_SECONDS", 0 if is_frozen else 600)

    async def check():
        async with running_core(make_launch(max_waiting=1)) as (core, _):
            late, other = LateFrontend(core, 1), CoreClient(make_launch(), core.frontends.connect)
            earlier = late.client.reservation()
            holding = asyncio.create_task(earlier.hold(1, seeds=0))
            await asyncio.sleep(0)
            late.calls.pass_on(9)
            late.news.pass_on(9)
            await holding
            earlier.release(lambda: None)
            asking = asyncio.create_task(other.reservation().hold(1, seeds=0))
            await asyncio.sleep(0)
            if not is_frozen:
                late.news.pass_on(9)
                late.calls.pass_on(9)
            await asyncio.wait([asking])
            assert isinstance(asking.exception(), Overloaded) == is_frozen
            assert core.room.open_choices == 1

    asyncio.run(check())


def test_a_scrape_counts_what_another_frontend_has_said(monkeypatch):
    monkeypatch.setattr(roll_calls, "MOST_SECONDS", 600)

    async def check():
        async with running_core(make_launch()) as (core, _):
            late, other = LateFrontend(core, 1), CoreClient(make_launch(), core.frontends.connect)
            late.client.count_refusal(Overloaded(""))
            scraping = asyncio.create_task(other.render_metrics())
            await asyncio.sleep(0)
            late.news.pass_on(9)
            late.calls.pass_on(9)
            assert re.search(rb'refusals_total{.*"overloaded".*} 1.0', await scraping)

    asyncio.run(check())
