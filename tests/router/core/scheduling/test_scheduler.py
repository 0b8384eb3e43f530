"""What the scheduler plans in particular situations."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from paceline.router.core.scheduling.policy import ArrivalOrder
from paceline.router.core.scheduling.scheduler import Scheduler
from tests.router.core.scheduling.fakes import (
    BLOCK,
    FakeRanks,
    QuickRanks,
    make_limits,
    make_sequence,
    tokens_in,
)


def run_to_the_end(scheduler, ranks):
    """Returns each step's spans: 0 for a verify, and the rows of each chunk."""
    steps = []
    while plan := scheduler.plan():
        scheduler.settle(ranks.step(plan))
        steps.append(ranks.widths)
    return steps


def chunks_by_home(plan):
    return [[work.prefill_rows for work in home.work if work.prefill_rows] for home in plan.homes]


def test_a_sequence_sure_to_end_is_not_launched_ahead():
    scheduler = Scheduler(make_limits(), ArrivalOrder(), prefix_cache=True, run_ahead=True)
    scheduler.add(make_sequence([1, 2, 3], max_tokens=1))
    assert scheduler.plan()
    assert scheduler.plan() is None


def test_a_verification_waits_for_its_chunk_rather_than_take_a_step_of_one_row():
    scheduler = Scheduler(make_limits(), ArrivalOrder(), prefix_cache=True, run_ahead=True)
    scheduler.add(sequence := make_sequence([1, 2, 3], max_tokens=20, verified=True))
    result = QuickRanks().step(scheduler.plan())
    assert scheduler.plan() is None
    (outcome,) = result.homes[0].outcomes
    outcome.known_rows = 19
    outcome.tokens[:] = sequence.request.parameters.expected_tokens[:1]
    scheduler.settle(result)
    assert chunks_by_home(scheduler.plan()) == [[19]]


def test_decoding_goes_on_while_a_long_prompt_arrives_in_chunks():
    limits = make_limits(max_num_batched_tokens=8)
    scheduler = Scheduler(limits, ArrivalOrder(), prefix_cache=False, run_ahead=False)
    scheduler.add(make_sequence([1], max_tokens=9))
    scheduler.add(make_sequence([2] * 20, max_tokens=1))
    chunks = run_to_the_end(scheduler, FakeRanks(limits, random.Random(0)))
    assert chunks[:4] == [[1, 7], [0, 7], [0, 6], [0]]


def step_seconds(spans):
    """Like a MoE on a CPU: the first rows wake experts, and each costs a little besides."""
    rows = sum(each or 1 for each in spans)
    return 0.01 + 0.06 * (1 - 0.75**rows) + 0.002 * rows


def gaps_beside_a_long_prompt(streams, pace_prefill, arrives_at):
    limits = make_limits(kv_blocks=999, max_num_seqs=17, max_num_batched_tokens=512)
    scheduler = Scheduler(
        limits, ArrivalOrder(), prefix_cache=False, run_ahead=True, pace_prefill=pace_prefill
    )
    ranks, plans, gaps = FakeRanks(limits, random.Random(0)), deque(), []
    for _ in range(streams):
        scheduler.add(make_sequence([1], max_tokens=180))
    long = make_sequence([2] * 600, max_tokens=1)
    while not long.generated:
        plans.extend(iter(scheduler.plan, None))
        result = ranks.step(plans.popleft())
        gaps.append(step_seconds(ranks.widths))
        result.timings.forward = gaps[-1]
        scheduler.settle(result)
        if len(gaps) == arrives_at:
            scheduler.add(long)
    usual = step_seconds([0] * streams)
    return [gap / usual for gap in gaps[arrives_at:]]


@pytest.mark.parametrize(("streams", "arrives_at"), [(1, 8), (16, 8), (16, 1)])
def test_pacing_keeps_gaps_short_and_the_prompt_moving(streams, arrives_at):
    paced, unpaced = (gaps_beside_a_long_prompt(streams, on, arrives_at) for on in (True, False))
    assert max(paced) < 5 < max(unpaced)
    assert max(paced) > 2


@pytest.mark.parametrize(("least_rows", "is_quick"), [(512, True), (4, False)])
def test_on_a_gpu_a_stream_does_not_starve_a_prompt(least_rows, is_quick):
    limits = make_limits(
        kv_blocks=2000, max_num_batched_tokens=4096, chunks={"least_rows": least_rows}
    )
    scheduler = Scheduler(
        limits, ArrivalOrder(), prefix_cache=False, run_ahead=False, pace_prefill=True
    )
    scheduler.add(stream := make_sequence([1], max_tokens=999))
    long, waited = make_sequence([2] * 4096, max_tokens=1), 0
    ranks, streamed = QuickRanks(), 0
    while not long.generated and waited < 0.5:
        result, rows = ranks.step(scheduler.plan()), sum(ranks.widths)
        result.timings.forward = 0.022 + 25e-6 * rows if rows else 0.004
        waited += result.timings.forward * (streamed >= 8)
        if (streamed := streamed + len(tokens_in(scheduler.settle(result), stream))) == 8:
            scheduler.add(long)
    assert (waited < 0.5) == is_quick


def test_a_step_has_few_rows_that_need_logits():
    limits = make_limits(kv_blocks=2000, max_num_batched_tokens=4096, max_num_seqs=40)
    scheduler = Scheduler(limits, ArrivalOrder(), prefix_cache=False, run_ahead=False)
    for length in 200, 200:
        scheduler.add(make_sequence([1] * length, max_tokens=1, prompt_logprobs=1))
    scheduler.add(make_sequence([2] * 900, max_tokens=1))
    plan = scheduler.plan()
    assert chunks_by_home(plan) == [[200, 56, 900]]
    assert plan.homes[0].draft_budget == 512 - 3


def test_streams_that_a_restart_paused_are_not_paced():
    limits, rng = make_limits(kv_blocks=99), random.Random(0)
    scheduler = Scheduler(
        limits, ArrivalOrder(), prefix_cache=False, run_ahead=False, pace_prefill=True
    )
    ranks, sequences = FakeRanks(limits, rng), [make_sequence([1] * n, 99) for n in (3, 150)]
    for sequence in sequences:
        scheduler.add(sequence)
    while not sequences[1].generated:
        scheduler.settle(ranks.step(scheduler.plan()))
    scheduler.lose_ranks()
    assert run_to_the_end(scheduler, FakeRanks(limits, rng))[1] == [0, 63]


def test_a_burst_of_prompts_is_not_paced():
    limits = make_limits(kv_blocks=99)
    scheduler = Scheduler(
        limits, ArrivalOrder(), prefix_cache=False, run_ahead=False, pace_prefill=True
    )
    for length in (40, 63):
        scheduler.add(make_sequence([1] * length, max_tokens=3))
    assert run_to_the_end(scheduler, FakeRanks(limits, random.Random(0)))[1] == [0, 39]


def test_blocks_kept_for_drafts_are_rolled_back_before_anyone_is_preempted():
    limits = make_limits(kv_blocks=8)
    scheduler = Scheduler(limits, ArrivalOrder(), prefix_cache=False, run_ahead=False)
    scheduler.add(make_sequence([1, 2], max_tokens=11))
    scheduler.add(make_sequence([3, 4], max_tokens=30, max_drafts=29))
    never_drafts = SimpleNamespace(randint=min)
    run_to_the_end(scheduler, FakeRanks(limits, never_drafts))
    assert scheduler.totals.generated_tokens == 41
    assert scheduler.totals.preemptions == 0


def test_a_cached_prefix_draws_sequences_home_until_the_load_outweighs_it():
    limits = make_limits(ranks=2, kv_blocks=40)
    scheduler = Scheduler(limits, ArrivalOrder(), prefix_cache=True, run_ahead=False)
    for prompt in ([9] * 21, [5] * 21):
        scheduler.add(make_sequence(prompt, max_tokens=1))
    run_to_the_end(scheduler, FakeRanks(limits, random.Random(0)))
    for _ in range(3):
        scheduler.add(make_sequence([5] * 21, max_tokens=1))
    homes = scheduler.plan().homes
    assert [[each.cached_rows for each in home.admissions] for home in homes] == [[0], [20, 20]]


@pytest.mark.parametrize(("paced", "chunk"), [(False, 64), (True, 40)])
def test_every_home_reads_a_long_prompt_in_the_same_step(paced, chunk):
    limits = make_limits(ranks=3, kv_blocks=99, chunks={"least_rows": 4, "most_rows": 40})
    scheduler = Scheduler(
        limits, ArrivalOrder(), prefix_cache=True, run_ahead=False, pace_prefill=paced
    )
    for token in range(5):
        scheduler.add(make_sequence([token] * 200, max_tokens=1))
    assert chunks_by_home(scheduler.plan()) == [[chunk]] * 3


def test_a_prompt_waits_a_step_for_the_home_that_has_its_prefix_and_lets_others_pass():
    limits = make_limits(ranks=2, kv_blocks=200, max_num_batched_tokens=16)
    scheduler = Scheduler(limits, ArrivalOrder(), prefix_cache=True, run_ahead=False)
    scheduler.add(make_sequence([5] * 201, max_tokens=1))
    run_to_the_end(scheduler, ranks := QuickRanks())
    for prompt in [5] * 200 + [6] * 16, [5] * 200 + [7] * 3, [8] * 9:
        scheduler.add(make_sequence(prompt, max_tokens=1))
    assert run_to_the_end(scheduler, ranks) == [[16, 9], [3]]


def test_a_plan_names_a_decoding_sequence_once_for_each_block():
    limits = make_limits(kv_blocks=99)
    scheduler = Scheduler(limits, ArrivalOrder(), prefix_cache=True, run_ahead=True)
    scheduler.add(make_sequence([1] * BLOCK, max_tokens=20 * BLOCK + 1))
    ranks, plans, named, met = QuickRanks(), deque(), 0, 0
    while plans.extend(iter(scheduler.plan, None)) or plans:
        named += len(plans[0].homes[0].work)
        met += len(scheduler.settle(ranks.step(plans.popleft())).updates)
    assert scheduler.totals.generated_tokens == 20 * BLOCK + 1
    assert (named, met) == (1 + 20, 2)


def test_a_prefix_is_reused_only_as_far_as_a_snapshot():
    limits = make_limits(kv_blocks=40, snapshots=4)
    scheduler = Scheduler(limits, ArrivalOrder(), prefix_cache=True, run_ahead=False)
    ranks, reused = FakeRanks(limits, random.Random(0)), []
    for prompt in [5] * 30, [5] * 30, [5] * 14 + [6], [5] * 14 + [7]:
        scheduler.add(sequence := make_sequence(prompt, max_tokens=1))
        run_to_the_end(scheduler, ranks)
        reused.append(sequence.cached_tokens)
    assert reused == [0, 24, 0, 12]
