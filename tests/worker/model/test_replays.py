"""A replayed pass has the bits of the pass itself, whatever its tokens and positions."""

import random
from functools import partial

import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.wire_pb2 import CommittedRows, VerifyCommand
from paceline.worker.runtime import passes
from tests.checkpoints import FAMILIES, write_checkpoint
from tests.support.in_process import TOKENS, load_executor
from tests.worker.model.test_queueing import WITH_TORCH

STEPS, SLOTS = 90, 3
CHECKPOINTS = WITH_TORCH | {family: partial(write_checkpoint, family) for family in FAMILIES}


def decode(folder, replays):
    """The logits of random steps with prefills and rejected drafts, and their executor."""
    executor = load_executor(folder, backend := CpuBackend(2), slots=SLOTS)
    if replays:
        executor.unpadded = passes.Replays(executor.model, backend.record)
    forward, executor.python_passes = executor.model.forward, []
    executor.model.forward = lambda batch: executor.python_passes.append(1) or forward(batch)
    rng, positions, logits = random.Random(0), [0] * SLOTS, []
    for _ in range(STEPS):
        verify, verdict = VerifyCommand(), CommittedRows()
        for slot in rng.sample(range(SLOTS), rng.randint(1, 2)):
            width, prefill, position = rng.choice([1, 1, 3]), rng.random() < 0.2, positions[slot]
            span = verify.spans.add(slot=slot, position=position, width=width, prefill=prefill)
            span.tokens.extend(rng.sample(TOKENS, width))
            span.output_rows = 1 if prefill else width
            verify.blocks.add(slot=slot, ids=range(slot, 64, SLOTS)[: (position + width) // 16 + 1])
            verdict.committed_rows.append(width if prefill else rng.randint(1, width))
            positions[slot] += verdict.committed_rows[-1]
        logits.append(executor.forward(verify))
        executor.commit(verify, verdict)
    return torch.cat(logits), executor


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_replays_have_the_same_bits(name, tmp_path):
    folder = CHECKPOINTS[name](tmp_path)
    (replayed, executor), (expected, _) = decode(folder, True), decode(folder, False)
    assert torch.equal(replayed, expected)
    assert len(executor.python_passes) < STEPS - 25


def test_the_comparison_notices_a_torch_operation_that_is_not_replayed(tmp_path, monkeypatch):
    folder = WITH_TORCH["sandwich"](tmp_path)
    monkeypatch.setattr("paceline.kernels.cpu.queue.Recorder._add", lambda *_: None)
    assert not torch.equal(decode(folder, True)[0], decode(folder, False)[0])


def test_recordings_keep_within_their_limit(granite, monkeypatch):
    expected, unlimited = decode(granite, True)
    monkeypatch.setattr(passes, "MOST_RECORDED_BYTES", most := unlimited.unpadded.nbytes // 2)
    replayed, limited = decode(granite, True)
    assert 0 < limited.unpadded.nbytes <= most
    assert torch.equal(replayed, expected)


def test_a_pass_that_reads_a_value_cannot_be_recorded():
    x = torch.ones(2)
    with pytest.raises(TypeError, match="cannot call tolist"):
        CpuBackend(1).record(lambda: x * x.tolist()[0])
