"""The prediction's parts move as the bytes behind them do."""

import numpy as np
import pytest

from benchmarks.gpu_prediction import Predictor
from benchmarks.loads import SHAPES
from benchmarks.routing_model import RecordedRouting
from benchmarks.step_model import Batch, HostCosts
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.layout import Layout
from paceline.worker.config.traffic import ExpertTraffic

QWEN = read_config(SHAPES / "qwen3-30b-a3b")


def routing(skew):
    """Four layers of 32 experts, of which the first ones are `skew` more popular."""
    keys = np.random.default_rng(0).random((2000, 4, 32)) + np.linspace(0, skew, 32)
    return RecordedRouting([np.argsort(keys)[..., :8]])


def test_even_routing_reaches_as_many_ranks_as_the_formula_says():
    experts = QWEN.blocks[1]
    expected = ExpertTraffic(experts, QWEN.hidden_size, Layout(8), 2).even_reach()
    work = routing(0).work(experts, 512, 8)
    assert work.reach == pytest.approx(expected, rel=0.03)
    assert (work.choices.sum(1) == 512 * 8).all()


def test_skew_slows_a_sparse_exchange_and_slices_do_not_feel_it():
    def parts(skew, flags):
        clusters = Predictor(HostCosts(0, 0, 0), routing(skew)).clusters(QWEN, 8)
        (cluster,) = (each for each in clusters if each.flags == flags)
        return cluster.step(QWEN, Batch(32, 500, width=1000)).on_ranks

    for part in "the experts' exchange", "the busiest rank's experts":
        assert parts(0.5, "-dp 8")[part] > 1.2 * parts(0, "-dp 8")[part]
        assert parts(0.5, "-tp 8")[part] == pytest.approx(parts(0, "-tp 8")[part], rel=0.05)
