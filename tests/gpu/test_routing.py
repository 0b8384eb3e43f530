"""Routing by sigmoids, in groups, with scales, and with a scorer in two halves."""

import pytest
import torch
from torch.testing import assert_close

from tests.gpu.checks import check_rows, one_type
from tests.kernels import routers

pytestmark = [pytest.mark.gpu_path, one_type]


@pytest.mark.parametrize(("experts", "top_k", "rule"), routers.RULES)
def test_by_sigmoid(backend, experts, top_k, rule):
    compute = routers.drawn(experts, top_k, rule, halves=experts == 12)
    check_rows(backend, compute, *routers.rows(5), parts=(1, 0, 2))


def test_a_biased_scorers_halves_in_parts_or_not(backend, monkeypatch):
    monkeypatch.setattr(routers, "SIZE", 1024)
    compute, rows = routers.drawn(7, 3, {}, halves=True, sigmoid=False), routers.rows(4)
    check_rows(backend, compute, *rows, parts=(1,))
    in_parts = compute(backend)(*rows)
    # As a full grid does, one program then adds up the parts.
    monkeypatch.setattr("paceline.kernels.gpu.matmul._FULL_GRID", 1)
    assert torch.equal(compute(backend)(*rows), in_parts)


@pytest.mark.parametrize(("biases", "chosen"), routers.CHOICES)
def test_biases_choose_but_do_not_weigh_and_ties_go_to_the_lowest_id(backend, biases, chosen):
    routing = routers.by_biases(backend, biases)
    assert routing.experts.tolist() == [chosen]
    assert_close(routing.weights, torch.full((1, 3), 1 / 3))


@pytest.mark.parametrize("x", [torch.nan, torch.inf])
def test_a_broken_row_is_routed_to_real_experts(backend, x):
    (chosen,) = routers.by_biases(backend, [0] * 12, x).experts.tolist()
    assert len(set(chosen) & set(range(12))) == 3
