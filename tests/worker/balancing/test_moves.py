"""Ranks in threads give plain's logits while their experts are shuffled between the passes."""

import re

import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.backend import Matrix
from paceline.kernels.interface.formats import INT4, INT8
from paceline.proto.control_pb2 import Launch
from paceline.proto.wire_pb2 import Result
from paceline.worker.balancing import balancer
from paceline.worker.config.families.registry import read_config
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.parallel.dispatch import EveryRowToEveryRank
from paceline.worker.runtime.executor import Executor
from paceline.worker.step.loading import load_model
from tests.checkpoints import WIDE, edit_tensors, write_checkpoint
from tests.support.in_process import KV_BLOCKS, load_executor
from tests.support.packers import PACKINGS
from tests.support.shuffling import at_random
from tests.support.thread_ranks import logits_of_a_reply, on_threads

SLICES_BETWEEN_PASSES = 41


class Shuffling(Executor):
    """Does many steps' balancing after each pass, so passes meet moves at every stage."""

    moves = 0

    def forward(self, command):
        logits = super().forward(command)
        sent = self.model.dispatcher.transport.sent
        for _ in range(SLICES_BETWEEN_PASSES):
            before = sent.nbytes
            self.model.expert_load.end_step()(result := Result())
            self.moves += result.expert_moves
            assert sent.nbytes - before <= balancer.PIECE_BYTES["cpu"]
        return logits


@pytest.fixture(autouse=True)
def shuffled(monkeypatch):
    monkeypatch.setattr(balancer, "plan", at_random)


def assert_equals_plain(folder, ranks, home_ranks=1, spare=1, rounding=None):
    spec, count = read_config(folder, rounding), ranks // home_ranks
    places = min(-(-spec.experts // ranks) + spare, spec.experts)
    balancing = {"places": places, "window_steps": 1, "interval_steps": 1}
    limits = {"max_num_seqs": 1, "max_drafts": 15, "balancing": balancing}
    launch = Launch(model={"folder": str(folder)}, limits=limits)

    def work(placement, transport):
        dispatcher = EveryRowToEveryRank(placement, transport)
        executor = Shuffling(load_model(launch, spec, CpuBackend(1), dispatcher).model)
        executor.model.caches.allocate(KV_BLOCKS)
        logits = logits_of_a_reply(executor, placement.home, range(count), count)
        assert executor.moves > 4
        return logits

    for home, logits in enumerate(on_threads(work, ranks, home_ranks)[::home_ranks]):
        plain = logits_of_a_reply(load_executor(folder, rounding=rounding), home)
        assert torch.equal(logits, plain), "the logits differ"


@pytest.mark.parametrize("most_dense_rows", [0, 1000], ids=["sparse", "dense"])
@pytest.mark.parametrize(("ranks", "home_ranks", "spare"), [(2, 2, 0), (3, 1, 0), (4, 2, 2)])
def test_layouts_and_exchanges(granite, ranks, home_ranks, spare, most_dense_rows, monkeypatch):
    monkeypatch.setattr(LoadContext, "most_dense_rows", most_dense_rows)
    monkeypatch.setitem(balancer.PIECE_BYTES, "cpu", 7001)
    assert_equals_plain(granite, ranks, home_ranks, spare)


@pytest.mark.parametrize(
    ("name", "rounding"), [("gpt_oss", INT8), ("deepseek_v3", INT4), ("gemma4", None)]
)
def test_biases_and_weights_that_are_rounded_at_load(name, rounding, tmp_path):
    assert_equals_plain(write_checkpoint(name, tmp_path), 3, rounding=rounding)


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_published_format(packing, tmp_path):
    sizes = {**WIDE, "num_hidden_layers": 1, "num_key_value_heads": 4, "num_experts": 4}
    folder = write_checkpoint("qwen3_moe", tmp_path, stacked=packing == "mxfp4 blocks", **sizes)
    PACKINGS[packing].apply(folder)
    assert_equals_plain(folder, 2)


def test_a_layer_that_the_ranks_hold_in_different_ways_stays_put(tmp_path, caplog):
    """A stack keeps GPTQ's order of inputs only if one of its experts needs it."""

    def put_in_order(tensors):
        for name, groups in tensors.items():
            if re.search(r"layers\.0\..*experts\.[01]\..*g_idx", name):
                tensors[name] = groups.sort().values

    folder = write_checkpoint("qwen3_moe", tmp_path, stacked=False, **WIDE | {"num_experts": 4})
    PACKINGS["gptq desc_act"].apply(folder)
    edit_tensors(folder, put_in_order)
    assert_equals_plain(folder, 2, spare=0)
    assert "the experts of 1 layer(s) will not move" in caplog.text


def test_the_comparison_notices_a_bias_that_stays_behind(tmp_path, monkeypatch):
    whole = Matrix.memory_of
    monkeypatch.setattr(Matrix, "memory_of", lambda *arguments: whole(*arguments)[:-1])
    with pytest.raises(AssertionError, match="the logits differ"):
        assert_equals_plain(write_checkpoint("gpt_oss", tmp_path), 2)
