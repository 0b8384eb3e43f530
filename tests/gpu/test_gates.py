"""What follows a product: its bias, its gate or a cap. Also a product for each head."""

import pytest
import torch

from paceline.kernels.interface.formats import GELU, MXFP4
from tests.gpu.checks import ON_GPU, REFERENCE, check_rows, one_type, rounded
from tests.kernels import drivers
from tests.kernels.drivers import CLAMPED, mix, pack, weights

pytestmark = [pytest.mark.gpu_path, one_type]


@pytest.mark.parametrize(("gate", "kind"), [(None, None), (GELU, None), (CLAMPED, MXFP4)])
def test_a_bias_comes_before_the_gate_and_the_scale(backend, gate, kind):
    matrix, bias = weights(2 * 75, 96), torch.randn(2 * 75)

    def compute(each):
        return lambda x: each.linear(x, pack(each, matrix, kind, gate, bias), 0.5)

    check_rows(backend, compute, rounded(backend, 70, 96))
    assert compute(backend)(torch.full((1, 96), torch.nan)).isnan().all()


def test_a_bias_is_added_once_in_parts_or_not(backend, monkeypatch):
    monkeypatch.setattr("paceline.kernels.gpu.matmul._FULL_GRID", 2)  # so that 140 rows fill it
    matrix, bias = weights(40, 1024), torch.randn(40)

    def compute(each):
        packed = pack(each, matrix, bias=bias)
        return lambda residual, x: each.add_linear(residual.clone(), x, packed, 0.22)

    check_rows(backend, compute, torch.randn(140, 40), rounded(backend, 140, 1024), parts=(1, 17))


def test_each_expert_has_its_own_biases_however_they_are_split(backend):
    gate_up, down, x = weights(3, 2 * 22, 50), weights(3, 50, 22), rounded(backend, 18, 50)
    biases = torch.randn(3, 2 * 22), torch.randn(3, 50)
    routing = drivers.route(REFERENCE, x, weights(3, 50), 2)

    def compute(each):
        def mixed(*rows):
            shares = [slice(0, 3)] if len(rows[0]) == len(x) else [slice(1, 3), slice(0, 1)]
            return mix(each, gate_up, down, shares, MXFP4, CLAMPED, biases)(*rows)

        return mixed

    check_rows(backend, compute, x, routing.experts, routing.weights, parts=(1, 2))


@pytest.mark.parametrize("shape", [(3, 75, 24), *[(128, 512, 128), (20, 256, 512)] * ON_GPU])
def test_linear_heads(backend, shape):
    stack = weights(*shape)

    def compute(each):
        return lambda x: each.linear_heads(x, pack(each, stack))

    check_rows(backend, compute, rounded(backend, 150, shape[0] * shape[2]))


@pytest.mark.parametrize("size", [1, 5000])
def test_soft_cap(backend, size):
    x = torch.randn(6, size) * 30
    x[:4, -1] = torch.tensor([torch.inf, -torch.inf, 1e4, 0])
    check_rows(backend, lambda each: lambda x: drivers.capped(each, x), x, parts=(1, 0, 3))
    assert drivers.capped(backend, x[:1] * torch.nan).isnan().all()
