"""Who goes first: priorities, short prompts behind long ones, and suspects of a crash."""

import random

import pytest

from paceline.router.core.scheduling.policy import PASSES_TO_PROMOTE, ArrivalOrder, PriorityOrder
from paceline.router.core.scheduling.quarantine import MOST_STRIKES
from paceline.router.core.scheduling.scheduler import Scheduler
from tests.router.core.scheduling.fakes import FakeRanks, make_limits, make_sequence, plain_tokens

CHUNKS = {"least_rows": 32, "most_rows": 40, "doubling_context": 80}


def scheduler_for(policy=None, *, paced=False, cache=False, **limits):
    limits = make_limits(**limits)
    flags = {"prefix_cache": cache, "run_ahead": True, "pace_prefill": paced}
    return Scheduler(limits, policy or ArrivalOrder(), **flags), FakeRanks(limits, random.Random(0))


def step(scheduler, ranks):
    scheduler.settle(ranks.step(scheduler.plan()))
    return ranks.widths


@pytest.mark.parametrize(("policy", "first"), [(ArrivalOrder(), 30), (PriorityOrder(), 4)])
def test_priority_orders_admission(policy, first):
    scheduler, _ = scheduler_for(policy, max_num_seqs=1)
    for length, priority in (30, 1), (4, -2), (3, -2), (5, 0):
        scheduler.add(make_sequence([1] * length, max_tokens=1, priority=priority))
    assert [len(each.tokens) for each in scheduler.plan().homes[0].admissions] == [first]


@pytest.mark.parametrize(("policy", "chunks"), [(ArrivalOrder(), [3, 5]), (PriorityOrder(), [8])])
def test_priority_comes_before_length_in_prefill(policy, chunks):
    scheduler, _ = scheduler_for(policy, max_num_batched_tokens=8)
    for length, priority in (30, 0), (3, 1):
        scheduler.add(make_sequence([1] * length, max_tokens=1, priority=priority))
        plan = scheduler.plan()
    assert [work.prefill_rows for work in plan.homes[0].work if work.prefill_rows] == chunks


@pytest.mark.parametrize(("policy", "victim"), [(ArrivalOrder(), 3), (PriorityOrder(), 12)])
def test_priority_chooses_whom_to_preempt(policy, victim):
    scheduler, ranks = scheduler_for(policy, kv_blocks=7)
    for length in (12, 3):
        scheduler.add(make_sequence([1] * length, max_tokens=16, priority=length))
    while not scheduler.totals.preemptions:
        step(scheduler, ranks)
    assert [len(each.request.prompt) for each in scheduler.waiting] == [victim]


def test_ageing_promotes_one_at_a_time():
    scheduler, ranks = scheduler_for(PriorityOrder(), max_num_seqs=1)
    for length, priority in [(2, 9)] * 30 + [(1, 0)] * 40:
        scheduler.add(make_sequence([1] * length, max_tokens=1, priority=priority))
    lengths = [step(scheduler, ranks)[0] for _ in range(2 * PASSES_TO_PROMOTE + 2)]
    assert lengths == ([1] * PASSES_TO_PROMOTE + [2]) * 2


def test_a_short_prompt_waits_for_one_small_chunk_of_a_long_one():
    scheduler, ranks = scheduler_for(paced=True, kv_blocks=99, chunks=CHUNKS)
    scheduler.add(make_sequence([1] * 200, max_tokens=1))
    running = scheduler.plan()
    assert scheduler.plan() is None
    scheduler.add(short := make_sequence([2] * 9, max_tokens=1))
    scheduler.settle(ranks.step(running))
    assert step(scheduler, ranks) == [9]
    assert short.output.ended
    # They shrink as the context makes each row dearer.
    first = running.homes[0].work[0].prefill_rows
    assert [first, *step(scheduler, ranks), *step(scheduler, ranks)] == [40, 26, 21]


def test_a_long_prompt_that_is_mostly_cached_overtakes_and_so_does_a_much_shorter_one():
    scheduler, ranks = scheduler_for(paced=True, cache=True, kv_blocks=300, chunks=CHUNKS)
    scheduler.add(earlier := make_sequence([3] * 200, max_tokens=1))
    while not earlier.output.ended:
        step(scheduler, ranks)
    prompts = [1] * 300, [2] * 200, [4] * 70, [3] * 205
    sequences, ends = [make_sequence(prompt, max_tokens=1) for prompt in prompts], {}
    for sequence in sequences:
        scheduler.add(sequence)
    while len(ends) < len(prompts):
        step(scheduler, ranks)
        ends |= dict.fromkeys(len(each.request.prompt) for each in sequences if each.output.ended)
    assert list(ends) == [205, 70, 300, 200]


@pytest.mark.parametrize("policy", [ArrivalOrder(), PriorityOrder()], ids=["fcfs", "priority"])
@pytest.mark.parametrize(("length", "grammar"), [(1, "g"), (5, ""), (70, "")])
def test_a_long_prompt_gets_a_slot_while_shorter_ones_queue_for_all(policy, length, grammar):
    scheduler, ranks = scheduler_for(policy, kv_blocks=99, max_num_seqs=1)
    scheduler.add(long := make_sequence([1] * 300, max_tokens=1))
    for _ in range(1000):
        while len(scheduler.waiting) < 3:
            scheduler.add(make_sequence([2] * length, max_tokens=3, grammar=grammar))
        step(scheduler, ranks)
    assert long.output.ended


def test_beside_a_stream_a_chunk_is_never_too_small_to_pay():
    scheduler, ranks = scheduler_for(paced=True, kv_blocks=99, chunks=CHUNKS)
    scheduler.add(make_sequence([1], max_tokens=30))
    for _ in range(5):
        step(scheduler, ranks)
    scheduler.add(make_sequence([2] * 200, max_tokens=1))
    assert step(scheduler, ranks) == [0, 32]


@pytest.mark.parametrize("seed", range(20))
def test_only_the_sequences_that_crash_the_ranks_are_blamed(seed):
    rng = random.Random(seed)
    scheduler, ranks = scheduler_for(kv_blocks=60, max_num_batched_tokens=16)
    sequences = [make_sequence([n] * rng.randint(1, 20), 25, rng.choice([0, 3])) for n in range(8)]
    fatal_rows = {each: rng.randint(1, len(each.tokens) + 9) for each in rng.sample(sequences, 2)}
    for sequence in sequences:
        scheduler.add(sequence)
    plans, blamed = [], set()
    while plans := [*plans, *iter(scheduler.plan, None)]:
        result = ranks.step(plans.pop(0))
        slots = ranks.slots.values()
        rows = {slot.tokens[0]: slot.rows for slot in slots}
        if any(rows.get(each.tokens[0], 0) >= row for each, row in fatal_rows.items()):
            for sequence in scheduler.lose_ranks():
                if sequence.strikes == MOST_STRIKES:
                    scheduler.remove(sequence)
                    blamed.add(sequence)
            plans, ranks = [], FakeRanks(ranks.limits, rng)
        else:
            scheduler.settle(result)
    assert blamed == set(fatal_rows)
    assert all(each.tokens == plain_tokens(each.request) for each in set(sequences) - blamed)
