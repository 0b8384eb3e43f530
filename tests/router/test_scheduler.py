"""A seeded simulation of the scheduler against a make-believe rank that checks every KV read."""

import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from paceline.proto.control_pb2 import Limits, Model
from paceline.proto.wire_pb2 import Outcome, Result
from paceline.router.output.reply import Reply
from paceline.router.scheduling.scheduler import Scheduler
from paceline.router.scheduling.sequence import Sequence
from tests.router.requests import make_request

BLOCK = 4
STOP = 0
NO_TEXT = SimpleNamespace(special_ids=range(100), decode=lambda *_: "")


def next_token(tokens):
    return hash(tuple(tokens)) % 29


def plain_tokens(request):
    tokens = list(request.prompt)
    for _ in range(request.options.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens


def make_sequence(prompt, max_tokens, max_drafts=0, stop_ids=()):
    request = make_request(prompt, stop_ids, max_tokens=max_tokens, max_drafts=max_drafts)
    return Sequence(request, Reply(request, Model(), NO_TEXT))


def make_limits(**changes):
    limits = {"ranks": 1, "kv_blocks": 16, "max_num_seqs": 6, "max_num_batched_tokens": 64}
    return Limits(block_rows=BLOCK, **{**limits, **changes})


class FakeRanks:
    """A cell of KV holds the tokens that led to it, so reading a stale or stolen one shows."""

    def __init__(self, limits, rng):
        self.limits, self.rng, self.slots, self.cells = limits, rng, {}, {}

    def step(self, plan):
        for slot in plan.releases:
            del self.slots[slot]
        for new in plan.admissions:
            assert new.slot not in self.slots
            state = {"tokens": list(new.tokens), "rows": new.cached_rows, "table": []}
            self.slots[new.slot] = SimpleNamespace(admission=new, **state)
        rows = sum(work.prefill_rows or 1 for work in plan.work) + plan.draft_budget
        assert rows <= self.limits.max_num_batched_tokens
        outcomes = [self.run(work, plan.draft_budget) for work in plan.work]
        return Result(step=plan.step, outcomes=[each for each in outcomes if each])

    def cell(self, slot, row):
        return slot.admission.home, slot.table[row // BLOCK], row % BLOCK

    def run(self, work, draft_budget):
        slot = self.slots[work.slot]
        if work.HasField("blocks"):
            assert work.blocks.first <= len(slot.table)
            slot.table[work.blocks.first :] = work.blocks.ids
        room = work.row_limit - slot.rows
        if room <= 0:
            return None
        most_drafts = min(room - 1, slot.admission.parameters.options.max_drafts, draft_budget)
        width = work.prefill_rows or 1 + self.rng.randint(0, most_drafts)
        committed = work.prefill_rows or self.rng.randint(1, width)
        known = len(slot.tokens)
        assert width <= room
        assert slot.rows + (work.prefill_rows or 1) <= known
        assert work.prefill_rows or slot.rows == known - 1
        while len(slot.tokens) <= slot.rows + committed:
            slot.tokens.append(next_token(slot.tokens))
        for row in range(slot.rows):
            assert self.cells[self.cell(slot, row)] == slot.tokens[: row + 1]
        for row in range(slot.rows, slot.rows + width):
            kept = row < slot.rows + committed
            self.cells[self.cell(slot, row)] = slot.tokens[: row + 1] if kept else "rejected"
        slot.rows += committed
        epoch = slot.admission.epoch
        tokens, drafted = slot.tokens[known:], 0 if work.prefill_rows else width - 1
        return Outcome(epoch=epoch, committed_rows=committed, tokens=tokens, drafted=drafted)


def check_accounts(scheduler, limits):
    leases = [sequence.lease for sequence in scheduler.running]
    slots = scheduler.leases.free_slots + [lease.slot for lease in leases]
    assert sorted(slots) == list(range(limits.max_num_seqs))
    for home, pool in enumerate(scheduler.leases.pools):
        used = Counter(block for lease in leases if lease.home == home for block in lease.blocks)
        assert sorted([*pool._free, *pool._idle, *used]) == list(range(pool.size))
        assert pool._users == [used[block] for block in range(pool.size)]


def simulate(seed):
    rng = random.Random(seed)
    limits = make_limits(
        ranks=rng.randint(1, 3),
        kv_blocks=rng.choice([12, 16, 40]),
        max_num_batched_tokens=rng.choice([6, 11, 64]),
    )
    scheduler = Scheduler(
        limits, prefix_cache=seed % 4 > 0, run_ahead=seed % 3 > 0, pace_prefill=seed % 5 == 4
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
            for sequence in [each for each in changed if each.reply.ended]:
                assert sequence.tokens == plain_tokens(sequence.request)
                live.remove(sequence)
        check_accounts(scheduler, limits)
    assert not scheduler.running
    assert not scheduler.waiting
    return scheduler.totals


def test_nothing_leaks_starves_or_reads_stale_rows():
    runs = [simulate(seed) for seed in range(60)]
    for event in ("preemptions", "over_runs", "cached_tokens"):
        assert sum(getattr(totals, event) for totals in runs) > 100
    assert sum(totals.accepted[1] for totals in runs) > 100


def test_the_simulation_notices_when_over_runs_are_kept(monkeypatch):
    monkeypatch.setattr(Scheduler, "_is_over_run", staticmethod(lambda launch: False))
    with pytest.raises(AssertionError):
        simulate(1)


def run_to_the_end(scheduler, ranks):
    plans = []
    while plan := scheduler.plan():
        plans.append(plan)
        scheduler.settle(ranks.step(plan))
    return plans


def test_a_sequence_sure_to_end_is_not_launched_ahead():
    scheduler = Scheduler(make_limits(), prefix_cache=True, run_ahead=True)
    scheduler.add(make_sequence([1, 2, 3], max_tokens=1))
    assert scheduler.plan()
    assert scheduler.plan() is None


def test_decoding_goes_on_while_a_long_prompt_arrives_in_chunks():
    limits = make_limits(max_num_batched_tokens=8)
    scheduler = Scheduler(limits, prefix_cache=False, run_ahead=False)
    scheduler.add(make_sequence([1], max_tokens=9))
    scheduler.add(make_sequence([2] * 20, max_tokens=1))
    plans = run_to_the_end(scheduler, FakeRanks(limits, random.Random(0)))
    chunks = [[work.prefill_rows for work in plan.work] for plan in plans]
    assert chunks[:4] == [[1, 7], [0, 7], [0, 6], [0]]


def step_seconds(plan):
    """Like a MoE on a CPU: the first rows wake experts, and each costs a little besides."""
    rows = sum(work.prefill_rows or 1 for work in plan.work)
    return 0.01 + 0.06 * (1 - 0.75**rows) + 0.002 * rows


def gaps_beside_a_long_prompt(streams, pace_prefill, arrives_at):
    limits = make_limits(kv_blocks=999, max_num_seqs=17, max_num_batched_tokens=512)
    scheduler = Scheduler(limits, prefix_cache=False, run_ahead=True, pace_prefill=pace_prefill)
    ranks, plans, gaps = FakeRanks(limits, random.Random(0)), deque(), []
    for _ in range(streams):
        scheduler.add(make_sequence([1], max_tokens=180))
    long = make_sequence([2] * 600, max_tokens=1)
    while not long.reply.ended:
        plans.extend(iter(scheduler.plan, None))
        result = ranks.step(plan := plans.popleft())
        gaps.append(step_seconds(plan))
        result.timings.forward = gaps[-1]
        scheduler.settle(result)
        if len(gaps) == arrives_at:
            scheduler.add(long)
    usual = step_seconds(SimpleNamespace(work=[SimpleNamespace(prefill_rows=0)] * streams))
    return [gap / usual for gap in gaps[arrives_at:]]


@pytest.mark.parametrize(("streams", "arrives_at"), [(1, 8), (16, 8), (16, 1)])
def test_pacing_keeps_gaps_short_and_the_prompt_moving(streams, arrives_at):
    paced, unpaced = (gaps_beside_a_long_prompt(streams, on, arrives_at) for on in (True, False))
    assert max(paced) < 5 < max(unpaced)
    assert max(paced) > 2


def test_streams_that_a_restart_paused_are_not_paced():
    limits, rng = make_limits(kv_blocks=99), random.Random(0)
    scheduler = Scheduler(limits, prefix_cache=False, run_ahead=False, pace_prefill=True)
    ranks, sequences = FakeRanks(limits, rng), [make_sequence([1] * n, 99) for n in (3, 150)]
    for sequence in sequences:
        scheduler.add(sequence)
    while not sequences[1].reply.length:
        scheduler.settle(ranks.step(scheduler.plan()))
    for sequence in scheduler.lose_ranks():
        sequence.crashes += 1
    plans = run_to_the_end(scheduler, FakeRanks(limits, rng))
    assert [work.prefill_rows for work in plans[1].work] == [0, 63]


def test_a_burst_of_prompts_is_not_paced():
    limits = make_limits(kv_blocks=99)
    scheduler = Scheduler(limits, prefix_cache=False, run_ahead=False, pace_prefill=True)
    for length in (40, 63):
        scheduler.add(make_sequence([1] * length, max_tokens=3))
    plans = run_to_the_end(scheduler, FakeRanks(limits, random.Random(0)))
    assert [work.prefill_rows for work in plans[1].work] == [0, 39]


def test_blocks_kept_for_drafts_are_rolled_back_before_anyone_is_preempted():
    limits = make_limits(kv_blocks=8)
    scheduler = Scheduler(limits, prefix_cache=False, run_ahead=False)
    scheduler.add(make_sequence([1, 2], max_tokens=11))
    scheduler.add(make_sequence([3, 4], max_tokens=30, max_drafts=29))
    never_drafts = SimpleNamespace(randint=min)
    run_to_the_end(scheduler, FakeRanks(limits, never_drafts))
    assert scheduler.totals.generated_tokens == 41
    assert scheduler.totals.preemptions == 0


def test_a_cached_prefix_draws_sequences_home_until_the_load_outweighs_it():
    limits = make_limits(ranks=2, kv_blocks=40)
    scheduler = Scheduler(limits, prefix_cache=True, run_ahead=False)
    for prompt in ([9] * 21, [5] * 21):
        scheduler.add(make_sequence(prompt, max_tokens=1))
    run_to_the_end(scheduler, FakeRanks(limits, random.Random(0)))
    for _ in range(3):
        scheduler.add(make_sequence([5] * 21, max_tokens=1))
    admissions = scheduler.plan().admissions
    assert [(each.home, each.cached_rows) for each in admissions] == [(1, 20), (1, 20), (0, 0)]
