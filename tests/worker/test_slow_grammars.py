"""A grammar's slow work happens between steps, and changes no sample."""

import threading

import pytest

from paceline.cluster.planning.model_source import describe_model
from paceline.worker.sampling import slot_sampling
from paceline.worker.sampling.grammar import Grammar
from tests.checkpoints import VOCAB_SIZE
from tests.support.sampler_bench import Bench


@pytest.fixture
def bench(granite):
    return Bench(describe_model("tiny", granite, VOCAB_SIZE))


@pytest.fixture
def may_mask(monkeypatch):
    """While it is clear, no mask can be worked out."""
    gate, mask = threading.Event(), Grammar.mask
    monkeypatch.setattr(Grammar, "mask", lambda self: gate.wait(60) and mask(self))
    yield gate
    gate.set()


def test_an_admission_does_not_wait_for_its_grammar(bench, may_mask):
    bench.admit([5], slot=1, regex="ab")
    bench.admit([5])
    assert bench.sampler.unready([0, 1], patience=60) == {1}
    assert bench.reply(1, 7) == [7]
    may_mask.set()
    assert bench.sampler.unready([1], patience=60) == set()


def test_after_a_slow_mask_the_next_are_made_off_the_step(bench, monkeypatch):
    (a,), threads, ask, places = bench.encode("a"), [], Grammar.mask, set()

    def mask(grammar):
        if grammar.kept not in places:  # It keeps a mask once it has made it.
            places.add(grammar.kept)
            threads.append(threading.current_thread() is threading.main_thread())
            grammar.seconds += 2 * slot_sampling.SLOW_SECONDS * (len(threads) == 2)
        return ask(grammar)

    monkeypatch.setattr(Grammar, "mask", mask)
    monkeypatch.setattr(slot_sampling, "SLOW_SECONDS", 60)
    bench.admit([5], regex="[ab]+")
    assert bench.reply(2, a) == [a] * 2
    assert bench.sampler.count_legal(0, [a]) == 0
    assert bench.reply(5, a) == [a] * 5
    assert threads == [False, True, False, False, False, False, True]
    assert bench.sampler.count_legal(0, [a]) == 1
