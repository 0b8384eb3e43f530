"""All that the scheduler talks to: ranks, and requests."""

from types import SimpleNamespace

from paceline.proto.control_pb2 import Limits
from paceline.proto.wire_pb2 import Outcome, Result
from paceline.router.core.scheduling.output_stage import output_stage_for
from paceline.router.core.scheduling.sequence import Sequence
from tests.router.requests import make_request

BLOCK = 4
STOP = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 29


def plain_tokens(request):
    tokens = list(request.prompt)
    for _ in range(request.options.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens


def make_sequence(
    prompt, max_tokens, max_drafts=0, stop_ids=(), grammar="", verified=False, party=None, **options
):
    request = make_request(
        prompt, stop_ids, max_tokens=max_tokens, max_drafts=max_drafts, **options
    )
    request.parameters.grammar = grammar
    if verified:
        request.parameters.expected_tokens.extend(plain_tokens(request)[len(prompt) :])
    return Sequence(request, output_stage_for(request), party)


def make_limits(**changes):
    limits = {"ranks": 1, "kv_blocks": 16, "max_num_seqs": 6, "max_num_batched_tokens": 64}
    limits |= {"max_drafts": 31, "chunks": {"least_rows": 4}}
    return Limits(block_rows=BLOCK, **{**limits, **changes})


def outcomes_of(plan, scheduler):
    """For the only plan in flight, without FakeRanks' checks, which are slow on long prompts."""
    result, held = Result(), {each.allocation.slot: each.allocation for each in scheduler.running}
    for work in plan.work:
        tokens = [] if held[work.slot].prefill_left else [1]
        rows = work.prefill_rows or 1
        result.outcomes.add(epoch=held[work.slot].epoch, committed_rows=rows, tokens=tokens)
    return result


class FakeRanks:
    """KV cells and recurrent states hold the tokens that led to them, so a stale one shows."""

    def __init__(self, limits, rng):
        self.limits, self.rng, self.slots, self.cells = limits, rng, {}, {}
        self.snapshots, self.window_cells = {}, {}

    def step(self, plan):
        for slot in plan.releases:
            del self.slots[slot]
        for new in plan.admissions:
            assert new.slot not in self.slots
            assert not self.limits.home_slots or new.slot % self.limits.ranks == new.home
            state = {"tokens": list(new.tokens), "rows": new.cached_rows, "table": [], "state": []}
            self.slots[new.slot] = SimpleNamespace(admission=new, window={}, ready=0, **state)
        rows = sum(work.prefill_rows or 1 for work in plan.work) + plan.draft_budget
        assert rows <= self.limits.max_num_batched_tokens
        # Like the real ranks: every restore, then the pass, then every snapshot.
        for slot, place in self.snapshot_orders(plan, "restore"):
            slot.state = self.snapshots.get(place)
        outcomes = [self.run(work, plan.draft_budget) for work in plan.work]
        for slot, place in self.snapshot_orders(plan, "snapshot"):
            self.snapshots[place] = slot.state
        return Result(step=plan.step, outcomes=[each for each in outcomes if each])

    def snapshot_orders(self, plan, kind):
        for work in (each for each in plan.work if each.HasField(kind)):
            assert work.prefill_rows
            assert getattr(work, kind) < self.limits.snapshots
            slot = self.slots[work.slot]
            yield slot, (slot.admission.home, getattr(work, kind))

    def cell(self, slot, row):
        return slot.admission.home, slot.table[row // BLOCK], row % BLOCK

    def window_cell(self, slot, row):
        return slot.admission.home, slot.window[row // BLOCK], row % BLOCK

    def run(self, work, draft_budget):
        slot = self.slots[work.slot]
        for change in work.blocks:
            if change.group:
                slot.window.update(enumerate(change.ids, change.first))
            else:
                assert change.first <= len(slot.table)
                slot.table[change.first :] = change.ids
        room = work.row_limit - slot.rows
        is_slow = slot.admission.parameters.grammar and not work.prefill_rows
        if room <= 0 or (is_slow and self.rng.random() < 0.3):
            return None
        most_drafts = min(room - 1, slot.admission.parameters.options.max_drafts, draft_budget)
        width = work.prefill_rows or 1 + self.rng.randint(0, most_drafts)
        committed = work.prefill_rows or self.rng.randint(1, width)
        known = len(slot.tokens)
        assert width <= room
        assert slot.rows + (work.prefill_rows or 1) <= max(known, slot.ready)
        assert work.prefill_rows or slot.rows == known - 1
        while len(slot.tokens) <= slot.rows + committed:
            slot.tokens.append(next_token(slot.tokens))
        for row in range(slot.rows):
            assert self.cells[self.cell(slot, row)] == slot.tokens[: row + 1]
        window = self.limits.window_rows
        for row in range(max(slot.rows + 1 - window, 0), slot.rows):
            seen = self.window_cells.get(self.window_cell(slot, row))
            assert seen == slot.tokens[: row + 1], "a window holds another's row"
        for row in range(slot.rows, slot.rows + width):
            written = slot.tokens[: row + 1] if row < slot.rows + committed else "rejected"
            self.cells[self.cell(slot, row)] = written
            if window:
                self.window_cells[self.window_cell(slot, row)] = written
        if self.limits.snapshots:
            assert slot.state == slot.tokens[: slot.rows], "the recurrent state is wrong"
        slot.rows += committed
        slot.state = slot.tokens[: slot.rows]
        epoch = slot.admission.epoch
        tokens, drafted = slot.tokens[known:], 0 if work.prefill_rows else width - 1
        outcome = Outcome(epoch=epoch, committed_rows=committed, tokens=tokens, drafted=drafted)
        if tokens and slot.admission.parameters.expected_tokens:
            slot.ready = max(slot.ready, slot.rows + self.rng.choice([0, 0, 3, 20]))
            outcome.known_rows = slot.ready - slot.rows
        return outcome
