"""One request cannot make another's stream wait long, whatever it asks for."""

from collections import deque

import pytest

from paceline.router.core.scheduling.policy import ArrivalOrder
from paceline.router.core.scheduling.scheduler import Scheduler
from paceline.router.core.scheduling.sequence import Sequence
from tests.router.core.scheduling.fakes import QuickRanks, make_limits, make_sequence, tokens_in

CHUNKS = {"least_rows": 23, "most_rows": 81, "doubling_context": 4000}


class SlowRanks(QuickRanks):
    """They take Granite's times on two cores."""

    def step(self, plan):
        self.seconds = 0.035
        result = super().step(plan)
        result.timings.forward = self.seconds
        return result

    def run(self, slot, width, committed, drafted=0):
        self.seconds += 0.006 * width * (1 + slot.rows / 4000)
        return super().run(slot, width, committed, drafted)


def gaps_beside(request, *, head_start, paced=True):
    """Of a stream that starts `head_start` steps before the request, or after it if negative."""
    limits = make_limits(
        kv_blocks=99999, max_num_seqs=64, max_num_batched_tokens=512, chunks=CHUNKS
    )
    scheduler = Scheduler(
        limits, ArrivalOrder(), prefix_cache=False, run_ahead=True, pace_prefill=paced
    )
    stream, ranks, plans = make_sequence([1], max_tokens=9999), SlowRanks(), deque()
    request = [
        Sequence(each.request, each.output, "request", stream=each.stream) for each in request
    ]
    gaps, step, waited = [], 0, 0
    while not all(each.output.ended for each in request):
        if step == max(-head_start, 0):
            scheduler.add(stream)
        for sequence in request if step == max(head_start, 0) else ():
            scheduler.add(sequence)
        plans.extend(iter(scheduler.plan, None))
        result, had_begun = ranks.step(plans.popleft()), stream.generated
        waited, step = waited + result.timings.forward, step + 1
        if tokens_in(scheduler.settle(result), stream):
            gaps += [waited] if had_begun else []
            waited = 0
    return gaps


REQUESTS = {
    "choices": lambda: [make_sequence([2] * 12, max_tokens=40) for _ in range(63)],
    "drafts": lambda: [make_sequence([2] * 3, max_tokens=200, max_drafts=15) for _ in range(40)],
    "prompts": lambda: [make_sequence([2] * 500, max_tokens=9) for _ in range(8)],
}


@pytest.mark.parametrize("head_start", [1, 9, -14])
@pytest.mark.parametrize("kind", REQUESTS)
def test_a_stream_flows_beside_any_request(kind, head_start):
    assert max(gaps_beside(REQUESTS[kind](), head_start=head_start), default=0) < 0.4


@pytest.mark.parametrize("kind", REQUESTS)
def test_without_pacing_it_does_not(kind):
    assert max(gaps_beside(REQUESTS[kind](), head_start=1, paced=False)) > 1


def test_a_request_alone_has_whole_steps():
    limits = make_limits(kv_blocks=9999, max_num_seqs=64, max_num_batched_tokens=512, chunks=CHUNKS)
    scheduler = Scheduler(
        limits, ArrivalOrder(), prefix_cache=False, run_ahead=False, pace_prefill=True
    )
    for _ in range(63):
        scheduler.add(make_sequence([2], max_tokens=9, party="request"))
    ranks = SlowRanks()
    for _ in range(5):
        scheduler.settle(ranks.step(scheduler.plan()))
        assert len(ranks.widths) == 63
