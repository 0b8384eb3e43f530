"""A grammar's masks, and the token at which it passes a limit, depend on its tokens alone."""

import random
import re

import pytest
import torch

from paceline.cluster.planning.model_source import describe_model
from paceline.common.grammars import GrammarError
from paceline.worker.sampling import slot_sampling
from paceline.worker.sampling.grammar import Grammar, GrammarWalk
from paceline.worker.sampling.rule import SampleOrder
from tests.checkpoints import VOCAB_SIZE
from tests.support.sampler_bench import Bench

AMBIGUOUS = {"grammar": 'start: e\ne: e e | e e e | "a"', "min_tokens": 400, "max_tokens": 400}
BLOWS_UP = {"regex": "([a-z]*[a-m][a-z]{20,400}[n-z]{0,9})+!"}


@pytest.fixture
def bench(granite, monkeypatch):
    monkeypatch.setattr(slot_sampling, "SLOW_SECONDS", 60)  # or a slow mask would end the drafts
    return Bench(describe_model("tiny", granite, VOCAB_SIZE))


def until_it_fails(bench, options, alphabet, drafts=0, restart_after=None):
    """The model wants one random text. Most drafts guess it."""
    rng, letters = random.Random(0), [bench.encode(letter)[0] for letter in alphabet]
    text, reply, error = rng.choices(letters, k=200), [], ""
    bench.admit([5], **options)
    while not error:
        if len(reply) == restart_after:
            bench.admit([5], reply, **options)
        wanted = text[len(reply) :][: drafts + 1]
        logits = torch.zeros(drafts + 1, VOCAB_SIZE)
        logits[range(drafts + 1), wanted] = 1
        guesses = [each if rng.random() < 0.8 else rng.choice(letters) for each in wanted[:-1]]
        [outcome] = bench.sampler.launch(logits, [SampleOrder(0, drafts=guesses)]).commit()
        reply, error = reply + list(outcome.tokens), outcome.error
    return len(reply), error


@pytest.mark.parametrize(
    ("options", "alphabet", "cause"),
    [
        (AMBIGUOUS, "a", "too ambiguous.* rules open at once"),
        (BLOWS_UP, "az", "patterns are too complex"),
    ],
    ids=["ambiguous", "regex"],
)
def test_it_fails_at_one_token_whatever_came_before(bench, options, alphabet, cause):
    length, error = alone = until_it_fails(bench, options, alphabet)
    assert length > 10
    assert re.search(cause, error)
    assert until_it_fails(bench, options, alphabet, drafts=4) == alone
    assert until_it_fails(bench, options, alphabet, restart_after=length - 2) == alone


def test_drafts_that_only_the_scout_can_afford_are_cut_from_the_reply(bench, monkeypatch):
    look = GrammarWalk.look

    def judge_gives_out(walk):
        if walk.kept == 2:
            raise GrammarError("out of fuel")
        return look(walk)

    monkeypatch.setattr(GrammarWalk, "look", judge_gives_out)
    alone = until_it_fails(bench, {"regex": "[ab]+"}, "a")
    assert until_it_fails(bench, {"regex": "[ab]+"}, "a", drafts=5) == alone
    assert alone[0] == 2


def test_a_rejected_draft_leaves_no_mask_behind(bench):
    source = 'start: "a" N "x" | "b" N "y"\nN: /[0-9]+/'
    grammar = Grammar(bench.grammars, source)
    a, b, one, x, y = (bench.encode(text)[0] for text in "ab1xy")
    for first, last in [(a, x), (b, y)]:
        grammar.start_drafts()
        grammar.advance(first)
        grammar.advance(one)
        assert [token for token in (x, y) if grammar.allows(token)] == [last]
        grammar.roll_back(0)


def test_endless_forced_text_fails(bench):
    bench.admit([5], regex="((#%){100}){100}")
    assert "forces more than 16384 tokens" in bench.sample(5).error
