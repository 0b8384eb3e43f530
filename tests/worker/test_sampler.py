"""The sampler, with its fast paths and its drafts, against the oracle that has neither."""

import random
from collections import Counter

import pytest
import torch

from paceline.cluster.planning.model_source import describe_model
from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.transfers import Arrived
from paceline.worker.sampling.grammar import Grammar
from paceline.worker.sampling.rows import NO_LEGAL_TOKEN
from paceline.worker.sampling.rule import NOT_FINITE, SampleOrder
from tests.checkpoints import EOS, VOCAB_SIZE
from tests.support.chats import HELLO, ONE_CALL, STRICT, Chats
from tests.support.features import CALL, END_CALL, END_THINK, NEWLINE, THINK, TOOLS, draw_request
from tests.support.published_chats import needs_templates, write_text_files
from tests.support.sampler_bench import Bench


@pytest.fixture
def bench(granite):
    return Bench(describe_model("tiny", granite, VOCAB_SIZE))


def random_logits(tokens, size=VOCAB_SIZE):
    generator = torch.Generator().manual_seed(hash(tuple(tokens)) % 2**32)
    return (torch.randn(size, generator=generator) * 8).round() / 4


def run_against_the_oracle(bench, rng, asked, options, wish=()):
    """The model would like its reply to start as `wish` does."""
    if len(asked) == 17:
        options["allowed_token_ids"] = [token for token in range(VOCAB_SIZE) if token % 7 != 3]
    if len(asked) in (3, 15) and not wish:  # pieces of what it would say otherwise
        said = list(asked)
        parameters = bench.admit(asked, **options).parameters
        while len(said) < len(asked) + 9 and said[-1] not in (-1, EOS):
            said.append(bench.oracle.sample(random_logits(said), parameters, said))
        ends = range(len(asked) + 3, len(said))
        words = (bench.validator.tokenizer.decode(said[end - end % 3 - 1 : end]) for end in ends)
        options["bad_words"] = [word for word in words if word.strip()]
    request = bench.admit(asked, **options)
    prompt, parameters, truth = list(request.prompt), request.parameters, list(request.prompt)

    def logits_after(tokens):
        logits = random_logits(tokens, bench.model.vocab_size)
        logits[list(wish[len(tokens) - len(prompt) :][:1])] += 99
        return logits

    while len(truth) < len(prompt) + len(wish) + 25 and truth[-1] not in (-1, EOS):
        truth.append(bench.oracle.sample(logits_after(truth), parameters, truth))
    tokens, events = list(prompt), Counter()
    while len(tokens) < len(truth):
        if rng.random() < 0.1:
            bench.admit(asked, tokens[len(prompt) :], **options)
        forced = list(bench.sampler.forced_tokens(0))
        drafts = [token for token in truth[len(tokens) : -1] if token >= 0][: rng.randint(0, 5)]
        drafts += rng.choices([EOS, THINK, END_THINK, END_CALL, *tokens], k=rng.randint(0, 3))
        if rng.random() < 0.5:
            drafts = drafts[: bench.sampler.count_legal(0, drafts)]
        logits = torch.stack([logits_after(tokens + drafts[:i]) for i in range(len(drafts) + 1)])
        (outcome,) = bench.sampler.launch(logits, [SampleOrder(0, drafts=drafts)]).commit()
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
def test_every_sample_is_the_oracles(bench, device, monkeypatch):
    monkeypatch.setattr(Arrived, "ready", lambda _: device != "busy")
    if device.endswith("EOS"):
        bench.model.tool_call.ClearField("close")
    rng = random.Random(device)
    events = sum(
        (run_against_the_oracle(bench, rng, *draw_request(rng)) for _ in range(260)), Counter()
    )
    assert min(events[name] for name in ("accepted", "forced", "complete")) > 10
    assert events["stuck"]


@pytest.mark.parametrize("style", ONE_CALL)
def test_every_sample_around_a_call_is_the_oracles(granite_copy, style):
    chats, rng, events = Chats(granite_copy, style), random.Random(style), Counter()
    bench = Bench(chats.model)
    preludes = ["", "\n", "So <", "<think>a", "\n<think>a</think>\n\n", "<think></think>\n\n\n"]
    choices = [{}, {}, {"tool_choice": "required"}, {"json_object": True}]
    for prelude in preludes * 2:
        written = rng.choice(ONE_CALL[style])
        wish = chats.encode(f"{prelude}|{written[: rng.choice([20, 45])]}")
        options = {"tools": STRICT, "temperature": 1, "seed": 1, **rng.choice(choices)}
        events += run_against_the_oracle(bench, rng, HELLO, options, wish)
    assert min(events["accepted"], events["forced"]) > 10


@needs_templates
@pytest.mark.parametrize("rule", [{}, {"json_object": True}], ids=str)
def test_every_sample_around_the_head_of_an_answer_is_the_oracles(tmp_path, rule):
    write_text_files("gpt-oss", tmp_path)
    (tmp_path / "config.json").write_text("{}")
    bench, rng = Bench(describe_model("tiny", tmp_path, VOCAB_SIZE + 7)), random.Random(0)
    options = {"thinking_token_budget": 4, "temperature": 1, "seed": 1, **rule}
    wishes = [bench.encode(text) for text in ("", "a<|end|>", "a<|end|>\n<|start|>")]
    events = sum((run_against_the_oracle(bench, rng, HELLO, options, w) for w in wishes), Counter())
    assert min(events["accepted"], events["forced"]) > 5


@pytest.mark.parametrize("style", ONE_CALL)
def test_a_strict_tool_binds_from_any_opener_and_not_before(granite_copy, style, monkeypatch):
    chats = Chats(granite_copy, style)
    bench, text = Bench(chats.model), chats.encode("So <b> {x} and <func")
    for written in ONE_CALL[style]:
        call, wrong = chats.encode(written), chats.encode(written.replace("3", "0"))
        marked = call[0] == CALL
        for before in [], [THINK, 9, END_THINK, NEWLINE], *[text, [THINK, 9]] * marked:
            bench.admit(HELLO, before, tools=STRICT)
            assert bench.sampler.count_legal(0, call) >= len(call) - 1
            assert bench.sampler.count_legal(0, wrong) == wrong.index(*chats.encode("0"))
            bench.admit(HELLO, before, tools=TOOLS)
            assert bench.sampler.count_legal(0, wrong) == len(wrong)
    for question in "mask", "allows", "advance", "forced_tokens":
        monkeypatch.delattr(Grammar, question)
    bench.admit(HELLO, tools=STRICT)
    assert bench.sampler.count_legal(0, text) == len(text)
    assert bench.reply(2, EOS) == [EOS, EOS]


@pytest.mark.parametrize("rule", [{"json_object": True}, {"require_tool_call": True}], ids=str)
def test_two_newlines_may_follow_thinking(bench, rule):
    first = bench.encode("{")[0] if "json_object" in rule else CALL
    assert bench.encode("\n") == [NEWLINE]
    bench.admit([THINK], [END_THINK], **rule)
    assert bench.reply(3, NEWLINE, first) == [NEWLINE, NEWLINE, first]
    bench.admit([5], **rule)
    assert bench.reply(1, NEWLINE, first) == [first]


def test_only_a_leading_marker_opens_thinking(bench):
    bench.admit([5], [8], thinking_token_budget=0)
    assert bench.reply(3, THINK) == [THINK] * 3
    bench.admit([5], [NEWLINE], thinking_token_budget=0)
    assert bench.reply(2, THINK) == [THINK, END_THINK]


def test_a_legal_unpenalised_argmax_needs_no_pass_over_the_vocabulary(bench, monkeypatch):
    monkeypatch.delattr(CpuBackend, "adjust")
    letters = [bench.encode(letter)[0] for letter in "ab"]
    bench.admit([5], regex="[ab]+", repetition_penalty=2, logit_bias={9: -1}, min_tokens=3)
    assert bench.reply(1, *letters) == letters[:1]
    with pytest.raises(AttributeError, match="adjust"):
        bench.sample(*letters)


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
    assert bench.reply(5, EOS, 8, CALL) == [8, 8, END_THINK, CALL, EOS]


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
    assert bench.sampler.count_legal(0, drafts) == position + 1
    assert bench.sample(fence, brace, drafts=drafts).tokens == [*drafts[: position + 1], brace]


def test_a_row_with_no_legal_token_or_broken_logits_fails(bench):
    bench.admit([5], choice=["a"], min_tokens=2)
    outcome = bench.sample(drafts=bench.encode("a"))
    assert (outcome.tokens, outcome.error) == (bench.encode("a"), NO_LEGAL_TOKEN)
    bench.admit([5], choice=["a"])
    logits = torch.zeros(1, VOCAB_SIZE).index_fill(1, torch.tensor(1), torch.nan)
    assert bench.sampler.launch(logits, [SampleOrder(0)]).commit()[0].error == NOT_FINITE


def test_a_bad_word_loses_only_its_last_token(bench):
    *start, last = word = bench.encode(" quick brown")
    assert start
    bench.admit([5], reply=start, bad_words=["quick brown"])
    assert bench.sample(last, 9).tokens == [9]
    assert bench.sample(last, 9).tokens == [last]
    assert bench.sampler.count_legal(0, word) == len(start)
