"""Routers by sigmoid, and what they must choose, for the tests of every backend."""

import pytest
import torch

from paceline.kernels.interface.backend import Router
from tests.kernels.drivers import pack, weights

SIZE = 48
# Each is its experts, how many a row takes, and the rest of its rule.
RULES = [
    pytest.param(7, 3, {"renormalise": False}, id="plain"),
    pytest.param(12, 3, {"groups": 4, "kept_groups": 2}, id="small groups"),
    pytest.param(160, 8, {"groups": 8, "kept_groups": 3}, id="large groups"),
    pytest.param(8, 4, {"groups": 4, "kept_groups": 2}, id="all that the groups hold"),
]
# With every logit 0, the biases alone choose: 3 of these, from 2 of their 4 groups.
CHOICES = [
    pytest.param([0] * 12, [0, 1, 2], id="all tie"),
    pytest.param([0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 0, 1], [3, 4, 7], id="groups tie"),
    pytest.param([9, -8, -8, 1, 1, 1, 0, 2, 2, 3, 0, 0], [9, 7, 8], id="the best is left out"),
    pytest.param([1, 1, 1, 0, 0, 0, 3, 0, 0, 0, 2, 2], [6, 10, 11], id="only two count"),
    pytest.param([-9, -9, -9, -3, -4, -5, -8, -8, -8, -2, -6, -7], [9, 3, 4], id="below zero"),
]


def drawn(experts, top_k, rule, *, halves=False, sigmoid=True):
    """For `check_rows`. On a coarse grid every sum is exact, so no rounding can turn a near tie."""
    scorer = (weights(experts * (1 + halves), SIZE) * 64).round() / 64
    bias, scales = (torch.randn(len(scorer)) * 8).round() / 8, torch.rand(experts) + 2
    choice_bias = torch.randn(experts) / 10 if sigmoid else None

    def compute(backend):
        matrix = pack(backend, scorer, bias=bias)
        router = Router(matrix, experts, top_k, choice_bias=choice_bias, scales=scales, **rule)

        def routed(x, padding):
            routing = backend.route(x, router, padding)
            return torch.cat([1000 * routing.experts, routing.weights], dim=1)

        return routed

    return compute


def rows(count):
    """And their padding."""
    return (torch.randn(count, SIZE) * 4).round() / 4, (torch.arange(count) == 2).int()


def by_biases(backend, biases, x=0.0):
    scorer = pack(backend, weights(12, SIZE))
    rule = {"choice_bias": torch.tensor(biases).float(), "groups": 4, "kept_groups": 2}
    return backend.route(torch.full((1, SIZE), x), Router(scorer, 12, 3, **rule))
