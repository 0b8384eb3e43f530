"""The draft-count controller on traces: made-up replies, and machines with known step costs."""

import random

import numpy as np
import pytest

from paceline.worker.speculation.controller import AdaptiveCounts, FixedCounts
from paceline.worker.speculation.costs import PassCost, StepCost
from paceline.worker.speculation.drafters.copiers import NgramDrafter
from paceline.worker.speculation.drafters.drafter import DraftOrder, Pace, Proposal

PROMPT = 300


def moe(rows):
    return np.interp(rows, [1, 2, 4, 8, 16, 32, 256], [1, 1.41, 1.89, 2.42, 3.14, 4.63, 28])


def gpu(rows):
    return 1 + rows / 200


def edit(rng):
    source = rng.choices(range(1000), k=PROMPT)
    return source + [rng.randrange(1000) if rng.random() < 0.02 else token for token in source]


def chat(rng):
    """Common words, and stock phrases that are seldom followed by the same thing."""
    phrases = [rng.choices(range(1000), k=rng.choice([1, 1, 1, 2, 3])) for _ in range(200)]
    return [token for phrase in rng.choices(phrases, k=2 * PROMPT) for token in phrase][
        : 2 * PROMPT
    ]


def speed_up(counts, texts, cost, rng):
    drafter, done, seconds = NgramDrafter(), dict.fromkeys(range(len(texts)), PROMPT), 0
    while done:
        live = [slot for slot in done if not counts.is_suspended(slot)]
        orders = [DraftOrder(slot, texts[slot][: done[slot]], 15) for slot in live]
        proposals = dict(zip(live, drafter.propose(orders), strict=True))
        chosen = counts.choose(proposals, len(done), 512)
        rows = len(done) + sum(chosen.values())
        seconds += cost(rows)
        counts.observe_step(rows, cost(rows) * rng.lognormvariate(0, 0.1), prefill=False)
        for slot, at in list(done.items()):
            drafts = proposals[slot].tokens[: chosen[slot]] if chosen.get(slot) else []
            truth = texts[slot][at : at + len(drafts) + 1]
            right = next((i for i, d in enumerate(drafts) if [d] != truth[i : i + 1]), len(drafts))
            counts.settle(slot, truth[: right + 1], len(drafts))
            done[slot] += right + 1
            if done[slot] >= len(texts[slot]):
                del done[slot]
                counts.release(slot)
    return PROMPT * cost(len(texts)) / seconds


@pytest.mark.parametrize(
    ("kind", "streams", "cost", "least"),
    [
        (edit, 1, moe, 3.2),
        (chat, 1, moe, 0.99),
        (edit, 16, moe, 1.2),
        (chat, 16, moe, 0.98),
        (chat, 1, gpu, 1.2),
    ],
)
def test_drafts_pay_where_they_can_and_cost_little_elsewhere(kind, streams, cost, least):
    rng, counts = random.Random(0), AdaptiveCounts()
    gains = [speed_up(counts, [kind(rng) for _ in range(streams)], cost, rng) for _ in range(4)]
    assert np.mean(gains) > least


def test_fixed_counts_lose_on_the_same_trace():
    rng = random.Random(0)
    assert speed_up(FixedCounts(), [chat(rng)], moe, rng) < 0.7


@pytest.mark.parametrize("cost", [moe, gpu])
def test_the_cost_is_learned_through_drift_and_stalls(cost):
    rng, learned, pace = random.Random(1), StepCost(), 1.0
    for _ in range(500):
        rows, pace = rng.choice([1, 1, 2, 4, 9, 16]), pace * rng.lognormvariate(0, 0.02)
        learned.observe(rows, cost(rows) * pace * (9 if rng.random() < 0.02 else 1))
    assert learned.ratios(1, 15) == pytest.approx(cost(np.arange(1, 17)) / cost(1), rel=0.15)


def test_a_sequence_whose_drafts_fail_is_suspended_and_probed_again():
    counts, proposal, pauses = AdaptiveCounts(), Proposal([1] * 15, 32), []
    for _ in range(400):
        # Its neighbour keeps the table hopeful.
        asked = {slot: proposal for slot in (0, 1) if not counts.is_suspended(slot)}
        chosen = counts.choose(asked, 2, 512)
        counts.settle(0, [1] * (chosen[0] + 1), chosen[0])
        # Its proposals are right only while they are not verified.
        counts.settle(1, [2] if chosen.get(1) else [1], chosen.get(1, 0))
        pauses.append("-" if counts.is_suspended(1) else " ")
    assert [len(pause) for pause in "".join(pauses).split()][:3] == [8, 16, 32]
    assert not counts.is_suspended(0)


def test_a_probe_stays_due_while_steps_are_fed():
    cost = PassCost()
    assert [cost.is_time_to_probe(pays=False) for _ in range(34)][-4:] == [False, True, True, True]
    cost.observe_pass(None)
    assert not cost.is_time_to_probe(pays=False)


def test_the_budget_goes_to_the_surest_drafts():
    proposals = {0: Proposal([1] * 9, 2), 1: Proposal([1] * 9, 40), 2: Proposal([1, 2], certain=2)}
    assert AdaptiveCounts().choose(proposals, 3, 5) == {1: 3, 2: 2}
    assert FixedCounts().choose(proposals, 3, 10) == {0: 9, 1: 1, 2: 0}


@pytest.mark.parametrize(
    ("acceptance", "pass_cost", "least", "most_passes"),
    [(0.8, 0.1, 1.9, 9999), (0.3, 0.5, 0.98, 60)],
)
def test_a_model_is_run_only_while_it_pays(acceptance, pass_cost, least, most_passes):
    rng, counts, tokens, seconds, passes = random.Random(0), AdaptiveCounts(), 0, 0, 0
    while tokens < 2000:
        made = 0 if counts.is_suspended(0) else counts.worth_making({0: 15}, 1, 512, Pace.COUNTED)
        if made:
            counts.observe_pass(pass_cost)
        drafted = counts.choose({0: Proposal([1] * made)}, 1, 512).get(0, 0)
        truth = [int(rng.random() < acceptance) for _ in range(drafted + 1)]
        kept = truth[: [*truth[:-1], 0].index(0) + 1]
        counts.settle(0, kept, drafted)
        counts.observe_step(1 + drafted, cost := 1 + drafted / 20, prefill=False)
        tokens, seconds, passes = (
            tokens + len(kept),
            seconds + cost + made * pass_cost,
            passes + made,
        )
    assert tokens / seconds > least
    assert 0 < passes < most_passes


def shadowed_speed_up(counts, streams, rng, cost=moe, pass_cost=0.33):
    """Two drafts in three are sure, and the rest are right 3 times in 4 or half the time."""
    slots, tokens, seconds = range(streams), 0, 0
    for _ in range(400):
        rooms = {slot: 15 for slot in slots if not counts.is_suspended(slot)}
        most = counts.worth_making(rooms, streams, 512, Pace.WATCHED) if rooms else 0
        made, live, passes = {slot: Proposal([], odds=[]) for slot in rooms}, list(rooms), 0
        while live and passes < most:
            passes += 1
            for slot in live:
                odds, chance = rng.choices([(5, 0.995), (1.6, 0.75), (0.2, 0.5)], [8, 3, 1])[0]
                made[slot].tokens.append(int(rng.random() < chance))
                made[slot].odds.append(odds)
            live = counts.worth_going_on({slot: made[slot] for slot in live})
        if passes:
            counts.observe_pass(pass_cost * cost(streams))
        chosen = counts.choose(made, streams, 512)
        for slot in slots:
            drafts = made[slot].tokens[: chosen[slot]] if chosen.get(slot) else []
            kept = [*drafts, 0].index(0) + 1
            counts.settle(slot, [1] * kept, len(drafts))
            tokens += kept
        counts.observe_step(rows := streams + sum(chosen.values()), cost(rows), prefill=False)
        seconds += cost(rows) + passes * pass_cost * cost(streams)
    return tokens / seconds / (streams / cost(streams))


def test_a_shadow_stops_at_doubtful_drafts_and_gains_by_it():
    adaptive, fixed = (
        shadowed_speed_up(counts, 1, random.Random(0))
        for counts in (AdaptiveCounts(), FixedCounts())
    )
    assert adaptive > 1.2 > 1 > fixed


def test_a_shadow_rests_where_it_cannot_pay():
    assert shadowed_speed_up(AdaptiveCounts(), 16, random.Random(0), pass_cost=0.6) > 0.98


def test_a_long_match_comes_before_the_model_and_a_short_one_after():
    counts = AdaptiveCounts()
    shadowed_speed_up(counts, 1, random.Random(0))
    long, short = Proposal([1] * 15, 32, recalled=True), Proposal([1] * 15, 1)
    assert set(counts.better_copied({0: long}, 1)) == {0}
    assert not counts.better_copied({0: short}, 1)
    assert counts.best_of(0, [short, long]) is long
    assert counts.best_of(0, [short, sure := Proposal([2] * 3, odds=[5] * 3)]) is sure


def test_a_crowd_that_drafts_nothing_is_looked_at_less_often_until_it_does():
    counts = AdaptiveCounts()

    def looks(sequences, steps):
        found = 0
        for _ in range(steps):
            found += counts.worth_looking(sequences)
            counts.choose({}, sequences, 64)
        return found

    assert [looks(64, 16), looks(64, 40), looks(8, 40)] == [16, 10, 40]
    assert counts.choose({slot: Proposal([1, 2], certain=2) for slot in range(32)}, 64, 64)
    assert looks(64, 16) == 16
