"""One rank's model inside the test's own process."""

import random

import torch
from transformers import AutoModelForCausalLM

from paceline.kernels.cpu.backend import CpuBackend
from paceline.proto.control_pb2 import Launch
from paceline.proto.wire_pb2 import BlockChange, Span, Verify
from paceline.worker.parallel.dispatch import Alone
from paceline.worker.runtime.executor import Executor
from paceline.worker.spec.families.registry import read_config
from paceline.worker.step.loading import load_model
from tests.checkpoints import VOCAB_SIZE

KV_BLOCKS = 64
TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=200)


def load_executor(folder, backend=None, dispatcher=None, rounding=None):
    launch = Launch(model={"folder": str(folder)}, limits={"max_num_seqs": 1, "max_drafts": 15})
    spec = read_config(folder, rounding)
    model = load_model(launch, spec, backend or CpuBackend(1), dispatcher or Alone()).model
    model.caches.allocate(KV_BLOCKS)
    return Executor(model)


def all_logits(executor, tokens):
    span = Span(width=len(tokens), tokens=tokens, prefill=True, output_rows=len(tokens))
    verify = Verify(spans=[span], blocks=[BlockChange(ids=range(KV_BLOCKS))])
    return executor.forward(verify)


def assert_matches_transformers(folder, backend=None, oracle=None):
    """`oracle` is a folder for transformers, if it is not to read the same one."""
    model = AutoModelForCausalLM.from_pretrained(oracle or folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0]
    errors = (all_logits(load_executor(folder, backend), TOKENS) - expected).abs().amax(1)
    # The fp16 cache costs about 0.003. It may also flip a near-tie between two experts.
    assert expected.std() > 1
    assert errors.median() < 0.01
    assert (errors > 0.05).sum() <= (2 if hasattr(model.config, "num_experts_per_tok") else 0)
