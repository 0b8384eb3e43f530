"""A GPU's packed stacks keep each matrix's bytes apart, so that an expert can be moved."""

import pytest
import torch

from paceline.kernels.interface.formats import INT4, INT8
from paceline.kernels.interface.weights import Weights, quantize

pytestmark = pytest.mark.gpu_path


@pytest.mark.parametrize("rounding", [None, INT8, INT4], ids=["16 bits", "int8", "int4"])
def test_copying_a_matrixs_memory_equals_packing_it_there(backend_class, rounding):
    backend, values, bias = backend_class(torch.bfloat16), torch.randn(3, 8, 256), torch.randn(3, 8)

    def packed(order):
        rows = values[order].bfloat16()
        weights = quantize(rows, rounding, rows.device) if rounding else Weights.of_floats(rows)
        return backend.pack(weights, bias=bias[order])

    stack, expected = packed([0, 1, 2]), packed([0, 2, 2])
    for target, source in zip(stack.memory_of(1), stack.memory_of(2), strict=True):
        target.copy_(source)
    for ours, theirs in zip(stack.tensors, expected.tensors, strict=True):
        assert ours is theirs is None or ours.equal(theirs)
