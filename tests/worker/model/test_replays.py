"""A replayed pass has the bits of the pass itself, whatever its tokens and positions."""

import random
from functools import partial
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.wire_pb2 import CommittedRows, VerifyCommand
from paceline.worker.runtime import passes
from paceline.worker.runtime.executor import Executor
from tests.checkpoints import FAMILIES, write_checkpoint
from tests.support.in_process import TOKENS, load_decoder
from tests.worker.model.test_queueing import WITH_TORCH

STEPS, SLOTS = 90, 3
CHECKPOINTS = WITH_TORCH | {family: partial(write_checkpoint, family) for family in FAMILIES}


class Decoded(NamedTuple):
    logits: torch.Tensor
    python_passes: int
    recorded_bytes: int


def decode(folder, replays):
    """Runs random steps with prefills and rejected drafts."""
    model = load_decoder(folder, backend := CpuBackend(2), slots=SLOTS)
    recorded = passes.Replays(model, backend.record)
    executor = Executor(model, unpadded=recorded if replays else None)
    model.forward = Mock(wraps=model.forward)
    rng, positions, logits = random.Random(0), [0] * SLOTS, []
    for _ in range(STEPS):
        command, committed = VerifyCommand(), CommittedRows()
        for slot in rng.sample(range(SLOTS), rng.randint(1, 2)):
            width, prefill, position = rng.choice([1, 1, 3]), rng.random() < 0.2, positions[slot]
            span = command.spans.add(slot=slot, position=position, width=width, prefill=prefill)
            span.tokens.extend(rng.sample(TOKENS, width))
            span.output_rows = 1 if prefill else width
            command.blocks.add(
                slot=slot, ids=range(slot, 64, SLOTS)[: (position + width) // 16 + 1]
            )
            committed.committed_rows.append(width if prefill else rng.randint(1, width))
            positions[slot] += committed.committed_rows[-1]
        logits.append(executor.forward(command))
        executor.commit(command, committed)
    return Decoded(torch.cat(logits), model.forward.call_count, recorded.nbytes)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_replays_have_the_same_bits(name, tmp_path):
    folder = CHECKPOINTS[name](tmp_path)
    replayed = decode(folder, True)
    assert torch.equal(replayed.logits, decode(folder, False).logits)
    assert replayed.python_passes < STEPS - 25


def test_the_comparison_notices_a_torch_operation_that_is_not_replayed(tmp_path, monkeypatch):
    folder = WITH_TORCH["sandwich"](tmp_path)
    monkeypatch.setattr("paceline.kernels.cpu.queue._Recorder._add", lambda *_: None)
    assert not torch.equal(decode(folder, True).logits, decode(folder, False).logits)


def test_recordings_keep_within_their_limit(granite, monkeypatch):
    unlimited = decode(granite, True)
    monkeypatch.setattr(passes, "MOST_RECORDED_BYTES", most := unlimited.recorded_bytes // 2)
    limited = decode(granite, True)
    assert 0 < limited.recorded_bytes <= most
    assert torch.equal(limited.logits, unlimited.logits)


def test_a_pass_that_reads_a_value_cannot_be_recorded():
    x = torch.ones(2)
    with pytest.raises(TypeError, match="cannot call tolist"):
        CpuBackend(1).record(lambda: x * x.tolist()[0])
