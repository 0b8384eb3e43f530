"""A seeded simulation of the scheduler against make-believe ranks that check every read."""

import random
from collections import Counter, deque

import pytest

from paceline.router.cache.snapshots import SnapshotManager
from paceline.router.scheduling.policy import ArrivalOrder
from paceline.router.scheduling.scheduler import Scheduler
from tests.router.scheduling.fakes import (
    BLOCK,
    STOP,
    FakeRanks,
    ShortestFirst,
    make_limits,
    make_sequence,
    plain_tokens,
)


def check_accounts(scheduler, limits):
    allocations = [sequence.allocation for sequence in scheduler.running]
    slots = scheduler.allocator.free_slots + [each.slot for each in allocations]
    assert sorted(slots) == list(range(limits.max_num_seqs))
    for home, pool in enumerate(scheduler.allocator.pools):
        used = Counter(block for each in allocations if each.home == home for block in each.blocks)
        assert sorted([*pool._free, *pool._idle, *used]) == list(range(pool.size))
        assert pool._users == [used[block] for block in range(pool.size)]
    for _, *others in (home.caches for home in scheduler.allocator._homes):
        for snapshots in others:
            known = [*snapshots._free, *snapshots._taking, *snapshots._cached.values()]
            assert sorted(known) == list(range(limits.snapshots)), "a snapshot is lost"
            assert scheduler._in_flight or not snapshots._taking


def simulate(seed, policy, recurrent):
    rng = random.Random(seed)
    limits = make_limits(
        ranks=rng.randint(1, 3),
        kv_blocks=rng.choice([12, 16, 40]),
        max_num_batched_tokens=rng.choice([6, 11, 64]),
        snapshots=rng.choice([1, 3, 12]) if recurrent else 0,
    )
    scheduler = Scheduler(
        limits,
        policy,
        prefix_cache=seed % 4 > 0,
        run_ahead=seed % 3 > 0,
        pace_prefill=seed % 5 == 4,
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
            live.append(make_sequence(prompt, length, rng.choice([0, 3, 9]), [STOP]))
            scheduler.add(live[-1])
        elif action < 0.17 and live:
            cancelled = live.pop(rng.randrange(len(live)))
            scheduler.remove(cancelled)
            scheduler.remove(cancelled)
            stalled = 0
        elif action < 0.175 and seed % 2:
            scheduler.lose_ranks()
            ranks, plans, stalled = FakeRanks(limits, rng), deque(), 0
        elif action < 0.6:
            if plan := scheduler.plan():
                plans.append(plan)
            assert plans or not live, "there is work, but nothing runs"
        elif plans:
            changed = scheduler.settle(ranks.step(plans.popleft()))
            assert set(changed) <= set(live)
            # At worst the oldest waits for every slot's holder to prefill and finish.
            stalled = 0 if not live or live[0] in changed else stalled + 1
            assert stalled < 200, "the oldest sequence starves"
            for sequence in [each for each in changed if each.output.ended]:
                assert sequence.tokens == plain_tokens(sequence.request)
                live.remove(sequence)
        check_accounts(scheduler, limits)
    assert not scheduler.running
    assert not scheduler.waiting
    return scheduler.totals


@pytest.mark.parametrize("policy", [ArrivalOrder(), ShortestFirst()], ids=["arrival", "shortest"])
@pytest.mark.parametrize("recurrent", [False, True], ids=["blocks", "snapshots"])
def test_nothing_leaks_starves_or_reads_stale_rows(policy, recurrent):
    runs = [simulate(seed, policy, recurrent) for seed in range(60)]
    for event in ("preemptions", "over_runs", "cached_tokens"):
        assert sum(getattr(totals, event) for totals in runs) > 100
    assert sum(totals.accepted[1] for totals in runs) > 100


def test_the_simulation_notices_when_over_runs_are_kept(monkeypatch):
    monkeypatch.setattr(Scheduler, "_is_over_run", staticmethod(lambda span: False))
    with pytest.raises(AssertionError):
        simulate(1, ArrivalOrder(), recurrent=False)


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
        simulate(1, ArrivalOrder(), recurrent=True)
