"""The picker, with its fast paths and its drafts, against the oracle that has neither."""

import random
from collections import Counter

import pytest
import torch

from paceline.cluster.planning.model_source import describe_model
from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.transfers import Arrived
from paceline.worker.sampling.picker import NO_LEGAL_TOKEN, NOT_FINITE
from paceline.worker.sampling.rule import PickOrder
from tests.checkpoints import EOS, VOCAB_SIZE
from tests.support.features import CALL, END_CALL, END_THINK, THINK, draw_request
from tests.support.picker_bench import Bench


@pytest.fixture
def bench(granite):
    return Bench(describe_model("tiny", granite, VOCAB_SIZE))


def logits_after(tokens):
    generator = torch.Generator().manual_seed(hash(tuple(tokens)) % 2**32)
    return (torch.randn(VOCAB_SIZE, generator=generator) * 8).round() / 4


def run_against_the_oracle(bench, rng):
    prompt, options = draw_request(rng)
    if len(prompt) == 17:
        options["allowed_token_ids"] = [token for token in range(VOCAB_SIZE) if token % 7 != 3]
    parameters, truth = bench.admit(prompt, **options), list(prompt)
    while len(truth) < len(prompt) + 25 and truth[-1] not in (-1, EOS):
        truth.append(bench.oracle.pick(logits_after(truth), parameters, truth))
    tokens, events = list(prompt), Counter()
    while len(tokens) < len(truth):
        if rng.random() < 0.1:
            bench.admit(prompt, tokens[len(prompt) :], **options)
        forced = list(bench.picker.forced_tokens(0))
        drafts = [token for token in truth[len(tokens) : -1] if token >= 0][: rng.randint(0, 5)]
        drafts += rng.choices([EOS, THINK, END_THINK, END_CALL, *tokens], k=rng.randint(0, 3))
        if rng.random() < 0.5:
            drafts = drafts[: bench.picker.count_legal(0, drafts)]
        logits = torch.stack([logits_after(tokens + drafts[:i]) for i in range(len(drafts) + 1)])
        (outcome,) = bench.picker.launch(logits, [PickOrder(0, drafts=drafts)]).commit()
        assert outcome.error or not forced or outcome.tokens[0] == forced[0]
        tokens += [*outcome.tokens, *[-1] * bool(outcome.error)]
        shorter = min(len(tokens), len(truth))
        assert tokens[:shorter] == truth[:shorter], options
        events.update(accepted=len(outcome.tokens[1:]), forced=bool(forced))
        events.update(complete=outcome.complete, stuck=bool(outcome.error))
        if outcome.complete or outcome.error:
            break
    return events


@pytest.mark.parametrize("device", ["idle", "busy", "idle, and calls end at EOS"])
def test_every_pick_is_the_oracles(bench, device, monkeypatch):
    monkeypatch.setattr(Arrived, "ready", lambda _: device != "busy")
    if device.endswith("EOS"):
        bench.model.tool_call.ClearField("close")
    rng = random.Random(device)
    events = sum((run_against_the_oracle(bench, rng) for _ in range(260)), Counter())
    assert min(events[name] for name in ("accepted", "forced", "complete")) > 10
    assert events["stuck"]


def test_a_legal_unpenalised_argmax_needs_no_pass_over_the_vocabulary(bench, monkeypatch):
    monkeypatch.delattr(CpuBackend, "adjust")
    letters = [bench.encode(letter)[0] for letter in "ab"]
    bench.admit([5], regex="[ab]+", repetition_penalty=2, logit_bias={9: -1}, min_tokens=3)
    assert bench.reply(1, *letters) == letters[:1]
    with pytest.raises(AttributeError, match="adjust"):
        bench.pick(*letters)


def test_penalties_have_vllms_meanings(bench):
    # Logits 3, 2 and 1. The prompt counts for repetition alone.
    bench.admit([7], repetition_penalty=2)
    assert bench.reply(3, 7, 8, 9) == [8, 7, 7]
    bench.admit([7], presence_penalty=1.5)
    assert bench.reply(4, 7, 8, 9) == [7, 8, 7, 7]
    bench.admit([7], frequency_penalty=0.75)
    assert bench.reply(5, 7, 8, 9) == [7, 7, 8, 7, 8]
    for since, expected in (True, 7), (False, 8):
        bench.admit([5], [7, CALL, 6, END_CALL], presence_penalty=2, penalize_since_tool_call=since)
        assert bench.reply(1, 7, 8) == [expected]


def test_the_end_is_held_back(bench):
    bench.admit([5], min_tokens=2, stop_token_ids=[7])
    assert bench.reply(3, EOS, 7, 8) == [8, 8, EOS]
    bench.admit([THINK], require_tool_call=True, thinking_token_budget=2)
    assert bench.reply(5, EOS, 8) == [8, 8, END_THINK, CALL, EOS]


def test_a_closed_thinking_block_stays_closed(bench):
    bench.admit([5], thinking_token_budget=0)
    assert bench.reply(4, THINK, END_THINK, 8) == [THINK, END_THINK, 8, 8]
    bench.admit([THINK, END_THINK, 1, 5])  # an earlier turn's
    assert bench.reply(1, THINK) == [THINK]


@pytest.mark.parametrize("position", range(4))
def test_the_grammar_starts_in_the_middle_of_a_draft(bench, position):
    fence, brace = bench.encode("`")[0], bench.encode("{")[0]
    bench.admit([THINK], json_object=True, thinking_token_budget=position)
    drafts = [fence] * position + [END_THINK, fence, fence]
    assert bench.picker.count_legal(0, drafts) == position + 1
    assert bench.pick(fence, brace, drafts=drafts).tokens == [*drafts[: position + 1], brace]


def test_a_row_with_no_legal_token_or_broken_logits_fails(bench):
    bench.admit([5], choice=["a"], min_tokens=2)
    outcome = bench.pick(drafts=bench.encode("a"))
    assert (outcome.tokens, outcome.error) == (bench.encode("a"), NO_LEGAL_TOKEN)
    bench.admit([5], choice=["a"])
    logits = torch.zeros(1, VOCAB_SIZE).index_fill(1, torch.tensor(1), torch.nan)
    assert bench.picker.launch(logits, [PickOrder(0)]).commit()[0].error == NOT_FINITE
