"""The CPU backend with one small fault each."""

import torch

from paceline.kernels.cpu.backend import CpuBackend


def nudge(tensor):
    """Changes the last bit of the last value."""
    tensor.view(torch.int32).view(-1)[-1] ^= 1
    return tensor


class WrongNorm(CpuBackend):
    """By 1%, in any batch."""

    def norm_heads(self, x, first, norm):
        super().norm_heads(x, first, norm)
        self._flush()
        x *= 1.01


class BatchDependentLinear(CpuBackend):
    """Right, but for a rounding in small batches."""

    def linear(self, x, matrix, scale=1.0):
        out = super().linear(x, matrix, scale)
        self._flush()
        return nudge(out) if len(x) < 4 else out
