"""A seeded simulation of the scheduler against make-believe ranks that check every read."""

import random
from collections import Counter, deque

import pytest

from paceline.proto.limits import blocks_for_chunks, blocks_for_one
from paceline.router.core.cache.snapshots import SnapshotManager
from paceline.router.core.cache.windows import WindowManager
from paceline.router.core.scheduling.policy import ArrivalOrder, PriorityOrder
from paceline.router.core.scheduling.quarantine import MOST_STRIKES
from paceline.router.core.scheduling.scheduler import Scheduler
from paceline.router.updates import Ending
from tests.router.core.scheduling.fakes import (
    BLOCK,
    STOP,
    FakeRanks,
    make_limits,
    make_sequence,
    plain_tokens,
)

STOP_STRING = 1


def check_pool(pool, tables):
    used = Counter(block for table in tables for block in table)
    assert sorted([*pool._free, *pool._idle, *used]) == list(range(pool.size))
    assert pool._users == [used[block] for block in range(pool.size)]


def check_accounts(scheduler, limits):
    allocations = [sequence.allocation for sequence in scheduler.running]
    slots = scheduler.allocator.free_slots + [each.slot for each in allocations]
    assert sorted(slots) == list(range(limits.max_num_seqs))
    for index, home in enumerate(scheduler.allocator._homes):
        there = [each for each in allocations if each.home == index]
        check_pool(home.blocks.pool, [each.tables[home.blocks.group].blocks for each in there])
        kinds = {type(cache): cache for cache in home.caches}
        if windows := kinds.get(WindowManager):
            check_pool(windows.pool, [each.tables[windows.group].blocks for each in there])
        if snapshots := kinds.get(SnapshotManager):
            known = [*snapshots._free, *snapshots._taking, *snapshots._cached.values()]
            assert sorted(known) == list(range(limits.snapshots)), "a snapshot is lost"
            assert scheduler._in_flight or not snapshots._taking


def add_windows(limits, rng):
    """With room for as few as one sequence, so that a claim that is too small runs it dry."""
    limits.window_rows, limits.max_drafts = rng.choice([1, 4, 5, 7, 14]), 9
    one = blocks_for_one(limits, 12 * BLOCK)
    limits.window_blocks = blocks_for_chunks(limits) + one * rng.choice([1, 2, 6, 12])


def up_to_stop_string(sequence, tokens):
    """The fake frontend reads one token as the end of a stop string."""
    start = len(sequence.request.prompt)
    if sequence.request.options.stop and STOP_STRING in tokens[start:]:
        return tokens[: tokens.index(STOP_STRING, start) + 1]
    return tokens


def trim_at_stop_strings(scheduler, updates):
    for sequence, update in updates.items():
        if sequence.request.options.stop and STOP_STRING in update.tokens:
            length = len(up_to_stop_string(sequence, sequence.tokens))
            scheduler.trim(sequence, length - len(sequence.request.prompt), Ending.STOP_STRING)


def simulate(seed, policy, cache="blocks"):
    rng, recurrent = random.Random(seed), cache == "snapshots"
    limits = make_limits(
        ranks=rng.randint(1, 3),
        kv_blocks=rng.choice([12, 16, 40]),
        max_num_batched_tokens=rng.choice([6, 11, 64]),
        snapshots=rng.choice([1, 3, 12]) if recurrent else 0,
        home_slots=6 * (recurrent and seed % 7 > 0),
        chunks={"least_rows": 4, "most_rows": rng.choice([0, 5]), "doubling_context": 30},
    )
    if cache == "windows":
        add_windows(limits, rng)
    scheduler = Scheduler(
        limits,
        policy,
        prefix_cache=seed % 4 > 0,
        run_ahead=seed % 3 > 0,
        pace_prefill=seed % 5 > 2,
    )
    ranks, plans = FakeRanks(limits, rng), deque()
    prefixes = [rng.choices(range(1, 29), k=30) for _ in range(3)]
    live, arrivals, stalled = [], 80, 0
    while arrivals or live or plans:
        action = rng.random()
        if action < 0.15 and arrivals:
            arrivals -= 1
            prompt = [*rng.choice(prefixes)[: rng.randint(0, 30)], rng.randint(1, 3)]
            longest = 12 * BLOCK - len(prompt)
            length = rng.choice([1, longest, rng.randint(1, longest)])
            options = {
                "priority": rng.choice([-(2**63), 0, 0, 5]),
                "grammar": rng.choice(["", "g"]),
                "party": arrivals // 4 + 1 if seed % 2 else None,
                "stop": ["a stop string"] if arrivals % 3 == 0 else [],
            }
            if not (drafts := rng.choice([0, 3, 9])) and arrivals % 2:
                options["verified"] = True
            live.append(make_sequence(prompt, length, drafts, [STOP], **options))
            scheduler.add(live[-1])
        elif action < 0.17 and live:
            cancelled = live.pop(rng.randrange(len(live)))
            scheduler.remove(cancelled)
            scheduler.remove(cancelled)
            stalled = 0
        elif action < 0.175 and seed % 2:
            was_alone = all(len(plan.work) == 1 for plan in plans) and len(plans) == 1
            for blamed in [each for each in scheduler.lose_ranks() if each.strikes == MOST_STRIKES]:
                assert was_alone
                scheduler.remove(blamed)
                live.remove(blamed)
            ranks, plans, stalled = FakeRanks(limits, rng), deque(), 0
        elif action < 0.6:
            if plan := scheduler.plan():
                plans.append(plan)
            assert plans or not live, "there is work, but nothing runs"
        elif plans:
            changed = scheduler.settle(ranks.step(plans.popleft()))
            assert set(changed) <= set(live)
            trim_at_stop_strings(scheduler, changed)
            # At worst the first waits for every slot's holder to prefill and finish.
            first = min(live, key=lambda each: each.place, default=None)
            stalled = 0 if not live or first in changed else stalled + 1
            assert stalled < 200, "the first sequence starves"
            for sequence in [each for each in changed if each.output.ended]:
                assert sequence.tokens == up_to_stop_string(
                    sequence, plain_tokens(sequence.request)
                )
                live.remove(sequence)
        check_accounts(scheduler, limits)
    assert not scheduler.running
    assert not scheduler.waiting
    return scheduler.totals


@pytest.mark.parametrize("policy", [ArrivalOrder(), PriorityOrder()], ids=["fcfs", "priority"])
@pytest.mark.parametrize("cache", ["blocks", "snapshots", "windows"])
def test_nothing_leaks_starves_or_reads_stale_rows(policy, cache):
    runs = [simulate(seed, policy, cache) for seed in range(20)]
    for event in ("preemptions", "over_runs", "cached_tokens"):
        assert sum(getattr(totals, event) for totals in runs) > 33
    assert sum(totals.accepted[1] for totals in runs) > 33


def steps_under_a_flood(seed):
    """Until two requests of the worst priority end, while better and shorter ones keep coming."""
    rng = random.Random(seed)
    limits = make_limits(kv_blocks=16, max_num_seqs=3, max_num_batched_tokens=8)
    scheduler = Scheduler(limits, PriorityOrder(), prefix_cache=True, run_ahead=False)
    ranks, worst = FakeRanks(limits, rng), seed % 2 * 2**62
    victims = [make_sequence([9] * length, 12, priority=worst) for length in (40, 3)]
    for victim in victims:
        scheduler.add(victim)
    for step in range(2000):
        while len(scheduler.waiting) < 6:
            prompt = rng.choices(range(1, 29), k=rng.randint(4, 8))
            scheduler.add(make_sequence(prompt, rng.randint(1, 9), priority=-step * bool(worst)))
        scheduler.settle(ranks.step(scheduler.plan()))
        if all(victim.output.ended for victim in victims):
            break
    return step


def test_no_flood_starves_a_long_prompt_or_a_bad_priority(monkeypatch):
    assert max(map(steps_under_a_flood, range(8))) < 200
    monkeypatch.setattr("paceline.router.core.scheduling.policy.PASSES_TO_PROMOTE", 10**9)
    assert steps_under_a_flood(1) == 1999
    monkeypatch.setattr("paceline.router.core.scheduling.policy.Overtaking.note", lambda *_: None)
    assert steps_under_a_flood(0) == 1999


def test_the_simulation_notices_when_over_runs_are_kept(monkeypatch):
    monkeypatch.setattr(Scheduler, "_is_over_run", staticmethod(lambda span: False))
    with pytest.raises(AssertionError):
        simulate(1, ArrivalOrder())


def first_blocks_key(self, allocation, rows):
    return allocation.keys.first(1, BLOCK)[0]


@pytest.mark.parametrize(
    ("method", "fault", "complaint"),
    [
        ("_key_at", first_blocks_key, "the recurrent state is wrong"),
        ("settle", lambda self, work, ran: self._taking.clear(), "a snapshot is lost"),
    ],
)
def test_the_simulation_notices_bad_snapshots(monkeypatch, method, fault, complaint):
    monkeypatch.setattr(SnapshotManager, method, fault)
    with pytest.raises(AssertionError, match=complaint):
        simulate(1, ArrivalOrder(), "snapshots")


def test_the_simulation_notices_a_window_that_is_freed_too_soon(monkeypatch):
    before = WindowManager._before

    def short(self, rows):
        return before(self, rows)[1:]

    monkeypatch.setattr(WindowManager, "_before", short)
    with pytest.raises((AssertionError, KeyError)):
        [simulate(seed, ArrivalOrder(), "windows") for seed in range(10)]
