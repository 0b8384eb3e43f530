"""What follows a product: its bias, its gate or a cap. Also a product for each head."""

import pytest
import torch
from torch.testing import assert_close

from paceline.kernels.interface.formats import FP8, GELU, INT8, MXFP4
from tests.kernels import drivers
from tests.kernels.checks import REFERENCE, check_rows
from tests.kernels.drivers import BASELINE, mix, pack, weights

KINDS = [None, *(pytest.param(kind, id=kind.name) for kind in (INT8, FP8, MXFP4))]


@pytest.mark.parametrize("gate", [None, *drivers.GATES])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 35])
def test_a_bias_comes_before_the_gate_and_the_scale(backend, gate, kind, rows):
    matrix, bias = weights(2 * 75, 128), torch.randn(2 * 75)

    def compute(each):
        packed = pack(each, matrix, kind, gate, bias)
        return lambda x: each.linear(x, packed, 0.5)

    check_rows(backend, compute, torch.randn(rows, 128))


def test_the_references_gelu_is_torchs():
    x, both = torch.linspace(-9, 9, 99)[:, None].bfloat16().float(), torch.ones(2, 1).bfloat16()
    expected = torch.nn.functional.gelu(x, approximate="tanh") * x
    assert_close(REFERENCE.linear(x, pack(REFERENCE, both, gated=GELU)), expected)


@pytest.mark.parametrize("gate", drivers.GATES)
def test_a_gate_saturates_and_lets_nan_through(backend, gate):
    x, both = torch.tensor([[-1e4], [-88.5], [-20], [0], [20], [88.5], [1e4]]), torch.ones(2, 1)

    def compute(each):
        return lambda x: each.linear(x, pack(each, both.bfloat16(), gated=gate))

    check_rows(backend, compute, x)
    assert compute(backend)(x * torch.nan).isnan().all()


def test_add_linear_with_a_bias(backend):
    matrix, bias = weights(70, 64), torch.randn(70)

    def compute(each):
        packed = pack(each, matrix, bias=bias)
        return lambda residual, x: each.add_linear(residual.clone(), x, packed, 0.22)

    check_rows(backend, compute, torch.randn(9, 70), torch.randn(9, 64))


@pytest.mark.parametrize("gate", drivers.GATES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_expert_has_its_own_biases_however_they_are_split(backend, gate, kind):
    gate_up, down, x = weights(8, 2 * 22, 50), weights(8, 50, 22), torch.randn(19, 50)
    biases = torch.randn(8, 2 * 22), torch.randn(8, 50)
    routing = drivers.route(BASELINE, x, weights(8, 50), 3)

    def compute(each):
        shares = [slice(5, 8), slice(0, 1), slice(1, 5)] if each is backend else [slice(0, 8)]
        return mix(each, gate_up, down, shares, kind, gate, biases)

    check_rows(backend, compute, x, routing.experts, routing.weights)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [0, 1, 7, 150])
def test_linear_heads(backend, kind, rows):
    stack = weights(5, 75, 24)

    def compute(each):
        packed = pack(each, stack, kind)
        return lambda x: each.linear_heads(x, packed)

    check_rows(backend, compute, torch.randn(rows, 5 * 24))


def test_linear_heads_refuses_rows_of_another_width():
    with pytest.raises(ValueError, match="not 5 heads of 24"):
        BASELINE.linear_heads(torch.randn(2, 24), pack(BASELINE, weights(5, 8, 24)))


@pytest.mark.parametrize("size", [1, 15, 389])
def test_soft_cap(backend, size):
    x = torch.randn(9, size) * 30
    x[:4, -1] = torch.tensor([torch.inf, -torch.inf, 1e4, 0])
    check_rows(backend, lambda each: lambda x: drivers.capped(each, x), x)
    assert drivers.capped(backend, x * torch.nan).isnan().all()
