"""The batched sampler against the per-row one, and the frames that come of their rows."""

import random

import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.noise import noise_key, noise_keys, seed_key
from paceline.proto.control_pb2 import Speech
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.tokens import SpeechIds, pack, unpack
from paceline.router.frontend.speech.prompt import Undelay, delayed
from paceline.worker.speech.sampler import CodeSampler
from tests.support.speech_oracle import RowSampler

CODES, SLOTS = 37, 5


def draw_options(rng):
    return GenerateRequest(
        temperature=rng.choice([0, 1e-6, 0.3, 1, 2]),
        top_k=rng.choice([0, 0, 1, 4]),
        top_p=rng.choice([1, 1, 0.2, 0.9]),
        seed=rng.randrange(-(2**63), 2**63),
    )


def compare(books):
    rng, ids = random.Random(books), SpeechIds(Speech(codebooks=books, codes=CODES))
    torch.manual_seed(books)
    sampler, running, lengths = CodeSampler(CpuBackend(1), ids, SLOTS), {}, set()
    waiting = [*range(2 * books + 3)] * 3  # the step from which each one's EOC comes
    while waiting or running:
        for slot in [each for each in range(SLOTS) if each not in running][: len(waiting)]:
            options = draw_options(rng)
            running[slot] = RowSampler(ids, options), options, [], waiting.pop()
            sampler.admit(slot, options, [])
        slots = rng.sample(list(running), rng.randint(1, len(running)))
        logits = torch.randn(len(slots), books, CODES) * 2
        for row, slot in zip(logits, slots, strict=True):
            _, options, history, eoc = running[slot]
            forced = len(history) == eoc or (len(history) > eoc and rng.random() < 0.5)
            row[0, ids.eoc] = 99 if forced else -99
            if rng.random() < 0.2:  # as after a preemption
                sampler.admit(slot, draw_options(rng), [[ids.eoc] * books] * 20)
                sampler.admit(slot, options, history)
        codes, logprobs, done = sampler.sample(logits, torch.tensor(slots))
        for index, slot in enumerate(slots):
            oracle, _, history, eoc = running[slot]
            row, scores = oracle.sample(logits[index])
            assert (codes[index].tolist(), bool(done[index])) == (row, oracle.done)
            assert logprobs[index].tolist() == pytest.approx(scores, abs=1e-4)
            history += [row] * (row[0] >= 0)
            if row[0] < 0 and rng.random() < 0.5:
                lengths.add((eoc, len(history)))
                del running[slot]
    return lengths


@pytest.mark.parametrize("books", [1, 2, 3, 8])
def test_the_batch_equals_the_oracle(books):
    for eoc, length in compare(books):
        assert length > books
        assert eoc < books or length == eoc + max(books - 1, 1)


def test_the_comparison_notices_a_slot_that_keeps_its_state(monkeypatch):
    def admit(self, slot, options, history, admit=CodeSampler.admit):
        end = int(self._states[slot, 1])
        admit(self, slot, options, history)
        self._states[slot, 1] = end or self._states[slot, 1]

    monkeypatch.setattr(CodeSampler, "admit", admit)
    with pytest.raises(AssertionError):
        compare(3)


def test_it_reads_no_value_on_the_host():
    """Tensors on the meta device have none to read."""

    class Shapes:
        device = torch.device("meta")

        def sample(self, logits, sampling):
            return logits.new_empty(len(logits), dtype=torch.int32)

        def logprobs(self, logits, rows, tokens, top):
            return None, logits.new_empty(len(rows), 1)

    sampler = CodeSampler(Shapes(), SpeechIds(Speech(codebooks=8, codes=CODES)), SLOTS)
    with torch.device("meta"):
        results = sampler.sample(torch.empty(3, 8, CODES), torch.arange(3))
    assert [each.shape for each in results] == [(3, 8), (3, 8), (3,)]


def test_keys_are_the_same_on_the_device():
    for seed, step, book in ((0, 0, 0), (-1, 5, 7), (2**63 - 1, 2**31, 31), (-(2**63), 1, 1)):
        assert noise_keys(*torch.tensor([seed_key(seed), step, book])) == noise_key(
            seed, step, book
        )


@pytest.mark.parametrize("books", [1, 2, 8])
@pytest.mark.parametrize("count", [0, 1, 3, 20])
def test_exactly_the_complete_frames_of_real_codes_come_out(books, count):
    rng, ids = random.Random(0), SpeechIds(Speech(codebooks=books, codes=CODES))
    frames = [rng.choices(range(ids.boc), k=books) for _ in range(count)]
    rows = [*delayed(frames, ids), [ids.eoc] * books]
    for cap in range(len(rows) + 1):
        assert (
            list(filter(None, map(Undelay(ids).push, rows[:cap])))
            == frames[: max(cap - books + 1, 0)]
        )
    assert ids.rows_of(unpack(pack(ids.of_codes(rows), books), books)) == rows
