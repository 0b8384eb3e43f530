"""However late the kernels run, torch never overtakes them, and layers need not see to that."""

from contextlib import nullcontext

import pytest
import torch

from paceline.kernels.cpu import queue
from tests.checkpoints import FAMILIES, WIDE, make_fp8, write_checkpoint
from tests.support.deferred import DeferredBackend
from tests.support.in_process import TOKENS, all_logits, load_executor

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# Those whose layers call torch between two kernels.
WITH_TORCH = {
    "sandwich": lambda folder: write_checkpoint("gemma4", folder),
    "yarn": lambda folder: write_checkpoint("qwen3", folder, rope_parameters=YARN),
    "fp8 hybrid": lambda folder: make_fp8(write_checkpoint("qwen3_5_moe", folder, **WIDE)),
}


def late_equals_prompt(folder, backend):
    late, prompt = (all_logits(load_executor(folder, b), TOKENS[:20]) for b in (backend, None))
    return torch.equal(late, prompt)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_same_bits_with_every_kernel_deferred(family, tmp_path):
    backend = DeferredBackend()
    assert late_equals_prompt(write_checkpoint(family, tmp_path), backend)
    assert backend.longest_queue > 5


def test_a_new_kernel_is_queued_and_waited_for_with_nothing_to_remember():
    class Extended(DeferredBackend):
        def halve(self, x, gates):
            self._run.gate(self._address(x), *x.shape, self._address(gates), 1, False)

    backend, x, gates = Extended(), torch.ones(2, 4), torch.zeros(2, 1)
    with backend.queueing():
        backend.halve(x, gates)
        backend.halve(x, gates)
        assert x.sum() == 2
    assert backend.longest_queue == 2


@pytest.mark.parametrize("case", WITH_TORCH)
def test_torch_inside_a_layer_waits_and_would_be_wrong_if_it_did_not(case, tmp_path, monkeypatch):
    folder = WITH_TORCH[case](tmp_path)
    assert late_equals_prompt(folder, DeferredBackend())
    monkeypatch.setattr(queue, "_KernelsFirst", lambda _: nullcontext())
    # Or memory that is used again might already hold the right values.
    monkeypatch.setattr(torch, "empty", torch.zeros)
    assert not late_equals_prompt(folder, DeferredBackend())
