"""Where the tests of whole clusters run: on a card, in its rehearsal, or in the interpreter.

A rehearsal runs what needs a card on the CPU's kernels, in padded steps. It tests the tests.
"""

import os

import pytest
import torch

from tests.support.clusters import running_cluster

GPUS = torch.cuda.device_count()
REHEARSAL = "GPU_CHECK_REHEARSAL" in os.environ
AT_SIZE = bool(GPUS or REHEARSAL)  # the interpreter is too slow for more than a few tokens
needs_a_gpu = pytest.mark.skipif(not AT_SIZE, reason="no GPU")


def gpu_cluster(model, *, faults="", **flags):
    if GPUS:
        return running_cluster(model, device="cuda", faults=faults, **flags)
    if flags.get("kv_cache_tokens", 0) is None:  # as on a GPU, the rank is to size its own pool
        flags["edit"] = lambda launch: launch.limits.ClearField("kv_blocks")
    stand_in = "buckets" if REHEARSAL else "interpreter"
    return running_cluster(model, faults=f"{stand_in} {faults}", **flags)
