"""Routing by sigmoids, in groups, with scales, and with a scorer in two halves."""

import pytest
import torch
from torch.testing import assert_close

from tests.kernels import routers
from tests.kernels.checks import REFERENCE, check_rows


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize(("experts", "top_k", "rule"), routers.RULES)
def test_by_sigmoid(backend, experts, top_k, rule, halves):
    check_rows(backend, routers.drawn(experts, top_k, rule, halves=halves), *routers.rows(21))


def test_by_softmax_with_a_bias_and_scales(backend):
    check_rows(backend, routers.drawn(7, 3, {}, halves=True, sigmoid=False), *routers.rows(21))


@pytest.mark.parametrize(("biases", "chosen"), routers.CHOICES)
def test_biases_choose_but_do_not_weigh_and_ties_go_to_the_lowest_id(backend, biases, chosen):
    for each in backend, REFERENCE:
        routing = routers.by_biases(each, biases)
        assert routing.experts.tolist() == [chosen]
        assert_close(routing.weights, torch.full((1, 3), 1 / 3))


@pytest.mark.parametrize("x", [torch.nan, torch.inf, 1e30])
def test_a_broken_row_is_routed_to_real_experts(backend, x):
    (chosen,) = routers.by_biases(backend, [0] * 12, x).experts.tolist()
    assert len(set(chosen) & set(range(12))) == 3
