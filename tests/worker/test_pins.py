"""The bits that each version of the arithmetic gives on a CPU.

A change that moves any must raise ARITHMETIC_VERSION. Then `python -m tests.worker.test_pins` adds
that version's pins. Those of a version that exists are never rewritten.
"""

import json
import tempfile
import zlib
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.constants import ARITHMETIC_VERSION
from paceline.kernels.interface.noise import noise_key
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.worker.config.stored.format import ROUNDINGS
from paceline.worker.sampling.rows import SampledRows, ScoredRows
from tests.checkpoints import VOCAB_SIZE, edit_tensors, write_checkpoint
from tests.support.in_process import all_logits, load_executor
from tests.support.unrounded import UnroundedRows

PINS = Path(__file__).with_name("pins.json")
# Between them, every kind of layer and each format that rounding makes.
CASES = [
    *("granitemoe none", "granitemoe int8", "granitemoe int4", "llama fp16", "qwen3_5_moe none"),
    *("gpt_oss none", "deepseek_v3 none", "gemma4 none", "minimax_m2 none", "mimo_v2_flash none"),
]
TOKENS = [(index * index + 3) % VOCAB_SIZE for index in range(70)]


def fill_by_name(tensors):
    """With values that no library's random numbers or rounding can change."""
    for name, tensor in tensors.items():
        raw = np.random.PCG64(zlib.crc32(name.encode())).random_raw(tensor.numel()) % 128
        values = 0.5 + raw / 128 if tensor.ndim == 1 else (raw - 63.5) / 256
        tensors[name] = torch.tensor(values).view(tensor.shape).to(tensor.dtype)


def samples_and_logprobs(logits):
    backend, sampled, scored = CpuBackend(1), SampledRows(), ScoredRows()
    options = GenerateRequest(temperature=0.9, top_p=0.9, top_k=50, min_p=0.01)
    edits = np.array([5], np.int32), np.array([[1.5, 1.2, 0.3]], np.float32)
    for row in range(len(logits)):
        sampled.add(row, options, noise_key(7, row), edits, None)
    scored.add(range(len(logits)), 3)
    samples = sampled.sample(backend, logits, backend.argmax(logits))
    return samples, *scored.score(backend, logits, samples)


def digest_of(case, folder, backend=None):
    family, weights = case.split()
    write_checkpoint(family, folder, dtype=torch.float16 if weights == "fp16" else torch.bfloat16)
    edit_tensors(folder, fill_by_name)
    logits = all_logits(load_executor(folder, backend, rounding=ROUNDINGS.get(weights)), TOKENS)
    assert logits.isfinite().all()
    results = logits, *samples_and_logprobs(logits)
    return sha256(b"".join(each.numpy().tobytes() for each in results)).hexdigest()[:16]


def pinned(case):
    return json.loads(PINS.read_text())[str(ARITHMETIC_VERSION)][case]


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_those_of_this_version(case, tmp_path):
    assert digest_of(case, tmp_path) == pinned(case), "raise ARITHMETIC_VERSION, and pin it"


def test_a_change_of_rounding_moves_them(tmp_path):
    assert digest_of(CASES[0], tmp_path, UnroundedRows(1)) != pinned(CASES[0])


if __name__ == "__main__":
    versions = json.loads(PINS.read_text())
    own = versions.setdefault(str(ARITHMETIC_VERSION), {})
    for new in (case for case in CASES if case not in own):
        with tempfile.TemporaryDirectory() as scratch:
            own[new] = digest_of(new, Path(scratch))
    PINS.write_text(json.dumps(versions, indent=2) + "\n")
