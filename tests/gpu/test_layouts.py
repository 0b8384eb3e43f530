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
from tests.support.thread_ranks import assert_layout_equals_plain

pytestmark = pytest.mark.gpu_path
FEW = Effort(rows=2, logit_rows=1, context=16, max_drafts=1, most_outputs=20, most_experts=3)
EFFORT = replace(FEW, rows=300, context=1024, most_outputs=None) if ON_GPU else FEW
on_a_card = pytest.mark.skipif(not ON_GPU, reason="no GPU")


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


@pytest.mark.parametrize(
    ("family", "ranks", "home_ranks", "sliced"),
    [
        ("qwen3_5_moe", 3, 3, True),
        ("deepseek_v3", 4, 2, False),
        *(pytest.param(family, 2, 2, True, marks=on_a_card) for family in ("gpt_oss", "gemma4")),
        pytest.param("olmoe", 2, 2, False, marks=on_a_card),
        pytest.param("qwen3_moe", 8, 1, False, marks=on_a_card),
    ],
)
def test_ranks_in_threads_equal_one(
    family, ranks, home_ranks, sliced, backend_class, tmp_path, monkeypatch
):
    """Whole experts meet a prompt in the sparse exchange, as planning it costs nothing here."""
    monkeypatch.setattr("paceline.worker.config.traffic.PLANNING_BYTES", 0)
    if not ON_GPU:  # The interpreter affords a short prompt and one more row.
        monkeypatch.setattr("tests.support.thread_ranks._STEPS", [(3, 3, 1), (1, 1, 1)])
    folder, backend = write_checkpoint(family, tmp_path), backend_class(torch.bfloat16)
    assert_layout_equals_plain(folder, ranks, home_ranks, sliced, backend=backend)
