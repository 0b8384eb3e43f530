"""The cases of `paceline doctor`, as tests that several processes can share.

The doctor compiles its kernels one at a time. After these, it finds them in Triton's cache.
"""

import pytest
import torch

from paceline.cluster.doctor.promise import _GPU_EFFORT, published_cases
from paceline.worker.selftest.case import distinct
from paceline.worker.selftest.trial import Trial
from tests.gpu.places import GPUS

pytestmark = [pytest.mark.gpu_path, pytest.mark.skipif(not GPUS, reason="no GPU")]
CASES = [
    pytest.param(dtype, case, id=f"{dtype}: {case.name}")
    for dtype in (torch.bfloat16, torch.float16)
    for case in distinct(published_cases(_GPU_EFFORT, half=dtype is torch.float16))
]


@pytest.mark.parametrize(("dtype", "case"), CASES)
def test_a_row_has_the_same_bits_in_any_batch(backend_class, dtype, case):
    Trial(backend_class(dtype), case).require_invariance()
    torch.cuda.empty_cache()  # other workers share the card
