"""The proof of `paceline doctor` on the Triton kernels, at sizes that the interpreter can afford."""

from dataclasses import replace

import pytest
import torch

from paceline.kernels.interface.formats import INT8
from paceline.worker.proof.case import Effort
from paceline.worker.proof.catalogue import Catalogue
from paceline.worker.proof.trial import Trial
from paceline.worker.spec.families.registry import read_config

pytestmark = pytest.mark.gpu_path
EFFORT = Effort(rows=10, logit_rows=2, context=32, max_drafts=3, most_outputs=32, most_experts=2)


def prove(backend, cases):
    for case in cases:
        trial = Trial(backend, case)
        assert trial.require_accuracy() < 0.05
        trial.require_invariance()


def test_every_kernel_passes_in_bf16(hybrid, backend_class):
    spec = read_config(hybrid)
    prove(backend_class(torch.bfloat16), Catalogue(spec, EFFORT).all())


def test_eight_bit_experts_pass_in_fp16(granite, backend_class):
    spec = read_config(granite, INT8)
    prove(backend_class(torch.float16), Catalogue(spec, replace(EFFORT, rows=3), half=True).mlps())
