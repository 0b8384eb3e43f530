"""Joined slices equal the whole in every Triton kernel, and both exchanges equal one rank."""

import re
from dataclasses import replace

import pytest
import torch

from paceline.kernels.interface.formats import INT4
from paceline.worker.config.families.registry import read_config
from paceline.worker.selftest.case import Effort
from paceline.worker.selftest.catalogue import Catalogue
from paceline.worker.selftest.trial import Trial
from tests.checkpoints import write_checkpoint
from tests.gpu.checks import ON_GPU

pytestmark = pytest.mark.gpu_path
FEW = Effort(rows=2, logit_rows=1, context=16, max_drafts=1, most_outputs=20, most_experts=3)
EFFORT = replace(FEW, rows=300, context=1024, most_outputs=None) if ON_GPU else FEW


@pytest.mark.parametrize(
    ("family", "rounding", "marks"),
    [
        ("qwen3_5_moe", None, "slices"),
        ("gpt_oss", INT4, "^attention.*window|biased.*slices"),
        ("deepseek_v3", None, "^latent|^linear_heads"),
    ],
)
def test_three_uneven_slices_join_to_the_whole(family, rounding, marks, backend_class, tmp_path):
    spec = read_config(write_checkpoint(family, tmp_path), rounding)
    catalogue = Catalogue(spec, replace(EFFORT, home_ranks=3, sliced_experts=True))
    cases = [case for case in catalogue.all() if re.search(marks, case.name)]
    assert cases
    for case in cases:
        assert case.layouts
        Trial(backend_class(torch.bfloat16), case).require_invariance()


def test_whole_experts_in_both_exchanges_and_their_copies(granite, backend_class):
    for case in Catalogue(read_config(granite), replace(EFFORT, homes=2)).mlps():
        trial = Trial(backend_class(torch.float16), case)
        trial.require_accuracy()
        trial.require_invariance()
