"""Routed experts give the bits of one rank in every layout, and send the bytes that are planned."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch

from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.backend import Norm, Router
from paceline.kernels.interface.formats import SILU
from paceline.proto.control_pb2 import Launch
from paceline.worker.balancing.places import FixedPlaces
from paceline.worker.config import traffic
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.layout import Layout
from paceline.worker.config.traffic import ExpertTraffic, Reach
from paceline.worker.layers import sharded_experts
from paceline.worker.layers.batch import SharedRows
from paceline.worker.layers.experts import ExpertRouter, ExpertStacks
from paceline.worker.layers.forward_pass import Residual
from paceline.worker.layers.sharded_experts import ShardedExperts
from paceline.worker.parallel.dispatch import Alone, EveryRowToEveryRank
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.routes import plan_rounds
from paceline.worker.runtime.executor import Executor
from paceline.worker.runtime.passes import Replays
from paceline.worker.step.loading import load_model
from tests.checkpoints import FAMILIES, edit_tensors, write_checkpoint
from tests.kernels.drivers import pack, weights
from tests.support.in_process import load_context, load_decoder, load_executor
from tests.support.thread_ranks import assert_layout_equals_plain, logits_of_a_reply, on_threads
from tests.worker.parallel.test_shared_memory import join_gloo, running

HIDDEN = 96
DEEPSEEK = Path(__file__).parents[3] / "benchmarks/shapes/deepseek-v3"
MOST_DENSE_ROWS = {"dense": sys.maxsize, "sparse": 0, "both": 12}


def using(exchange):
    return patch.object(ExpertTraffic, "most_dense_rows", MOST_DENSE_ROWS[exchange])


def layouts(*rank_counts):
    """Lists every layout of so many ranks, with each exchange that it has."""
    sliced = [(Layout(ranks, ranks, True), "dense") for ranks in rank_counts if ranks > 1]
    whole = [
        (Layout(ranks, size), exchange)
        for ranks in rank_counts
        for size in range(1, ranks + 1)
        for exchange in ("dense", "sparse")
        if ranks % size == 0
    ]
    return [pytest.param(*each, id=f"{each[0].flags} {each[1]}") for each in sliced + whole]


def sizes(layout):
    return layout.ranks, layout.home_ranks, layout.slices_experts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No number of ranks shares out its 11 experts evenly."""
    heads = {"num_attention_heads": 8, "head_dim": 16}
    return write_checkpoint("qwen3_moe", tmp_path_factory.mktemp("moe"), num_experts=11, **heads)


@pytest.mark.parametrize(("layout", "exchange"), layouts(1, 2, 3, 4, 8))
def test_every_layout_equals_plain(folder, layout, exchange):
    with using(exchange):
        assert_layout_equals_plain(folder, *sizes(layout))


def test_64_ranks_equal_plain(tmp_path):
    shape = {"num_attention_heads": 64, "head_dim": 16, "moe_intermediate_size": 64}
    shape |= {"num_experts": 70, "num_hidden_layers": 1}
    folder = write_checkpoint("qwen3_moe", tmp_path, stacked=True, **shape)
    assert_layout_equals_plain(folder, 64, 64, slices_experts=True)
    with patch.object(ExpertTraffic, "most_dense_rows", 64):  # Decoding is dense, and the rest not.
        assert_layout_equals_plain(folder, 64, 8)
        assert_layout_equals_plain(folder, 64)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "deepseek_v3"])
def test_biases_norms_and_shared_experts_beside_a_sparse_exchange(name, tmp_path):
    with using("sparse"):
        assert_layout_equals_plain(write_checkpoint(name, tmp_path), 4, 2)


def test_the_comparison_notices_outputs_in_the_wrong_places(folder, monkeypatch):
    def swapped(*arguments):
        for outward, inward in plan_rounds(*arguments):
            yield outward._replace(places=outward.places[:, ::-1]), inward

    monkeypatch.setattr(sharded_experts, "plan_rounds", swapped)
    with using("dense"):
        assert_layout_equals_plain(folder, 2)
    with using("sparse"), pytest.raises(AssertionError):
        assert_layout_equals_plain(folder, 2)


class Ran(NamedTuple):
    normed: torch.Tensor
    choices: torch.Tensor
    nbytes: int
    collectives: int


def experts_of(spec):
    return spec.layers[-1].blocks[-1]


def load_layer(folder, backend, dispatcher):
    load = replace(load_context(folder, backend), dispatcher=dispatcher)
    return load.experts(experts_of(load.model), "model.layers.1.")


def run_layer(folder, layout, x, counts, padding=None):
    """Runs one layer's experts alone. Home h has `counts[h]` of the rows `x`."""

    def work(placement, transport):
        backend, own = CpuBackend(1), x.split(counts)[placement.home]
        dispatcher = EveryRowToEveryRank(placement, transport) if layout.ranks > 1 else Alone()
        residual = Residual(backend, own.clone())
        layer = load_layer(folder, backend, dispatcher)
        choices = layer.add_to(residual, own, SharedRows(counts, padding), 0.5)
        normed = residual.normed(Norm(torch.ones(HIDDEN), 1e-6))
        return Ran(normed, choices, transport.sent.nbytes, transport.sent.collectives)

    return on_threads(work, *sizes(layout))


def assert_layer_equals_plain(folder, layout, x, counts, padding=None):
    (plain,) = run_layer(folder, Layout(), x, [len(x)], padding)
    by_rank = run_layer(folder, layout, x, counts, padding)
    for rank, ran in enumerate(by_rank):
        expected = plain.normed.split(counts)[rank // layout.home_ranks]
        torch.testing.assert_close(ran.normed, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ran.choices, plain.choices)
    return by_rank


def rows(count):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(0))


def reach_of(choices, counts, experts):
    """Works out, a row at a time, what lies away from the rank that dispatches it."""
    shares = Placement(ranks=len(counts)).shares(experts)
    holders = [rank for rank, share in enumerate(shares) for _ in share]
    senders = [rank for rank, count in enumerate(counts) for _ in range(count)]
    away = [
        [holders[expert] for expert in row if holders[expert] != sender]
        for row, sender in zip(choices.tolist(), senders, strict=True)
    ]
    return Reach(np.mean([len(set(each)) for each in away]), np.mean([*map(len, away)]))


@pytest.mark.parametrize(("layout", "exchange"), layouts(1, 4))
def test_the_planned_traffic_is_what_is_sent(folder, layout, exchange):
    counts, spec = [13, 1, 0, 6][: layout.homes], experts_of(read_config(folder))
    with using(exchange):
        by_rank = assert_layer_equals_plain(folder, layout, rows(sum(counts)), counts)
        senders = Placement(0, *sizes(layout)).among_members(counts)
        reach = reach_of(by_rank[0].choices, senders, spec.experts)
        planned = ExpertTraffic(spec, HIDDEN, layout, 4).of_pass(sum(counts), reach=reach)
    assert sum(ran.nbytes for ran in by_rank) == round(planned.row_bytes * sum(counts))
    assert {ran.collectives for ran in by_rank} == {planned.collectives}


def test_the_ranks_choose_the_cheaper_exchange_unless_a_pass_is_padded(folder):
    layout, spec = Layout(4), experts_of(read_config(folder))
    planned = ExpertTraffic(spec, HIDDEN, layout, 4)
    most = planned.most_dense_rows
    for count, padding, expected in (
        (most, None, planned.dense()),
        (most + 1, None, planned.sparse()),
        (most + 1, torch.arange(most + 1, dtype=torch.int32) % 2, planned.dense()),
    ):
        by_rank = assert_layer_equals_plain(
            folder, layout, rows(count), [count - 3, 1, 1, 1], padding
        )
        sent = sum(ran.nbytes for ran in by_rank) / count
        assert sent == pytest.approx(expected.row_bytes, rel=0.1)
        assert planned.of_pass(count, padded=padding is not None) == expected
    # With two ranks and many choices, sums are smaller than the outputs that they add up.
    deepseek = experts_of(read_config(DEEPSEEK))
    assert ExpertTraffic(deepseek, 7168, Layout(2), 4).most_dense_rows == sys.maxsize


@pytest.mark.parametrize("home_ranks", [1, 2, 8])
def test_rows_that_all_choose_alike_arrive_in_rounds_of_a_bounded_size(
    folder, home_ranks, monkeypatch
):
    layout, brought, run = Layout(8, home_ranks), [], CpuBackend.expert_outputs

    def counting(backend, x, sources, *others):
        brought.append(len(sources))
        return run(backend, x, sources, *others)

    monkeypatch.setattr(CpuBackend, "expert_outputs", counting)
    monkeypatch.setattr(traffic, "LEAST_ROUND_ROWS", 0)
    x, counts = rows(1) + rows(8 * 15) / 100, [15 * home_ranks] * layout.homes
    with using("sparse"):
        assert_layer_equals_plain(folder, layout, x, counts)
    assert len(brought) > layout.ranks
    assert max(brought) <= traffic.most_round_choices(15, 3, layout.ranks) < len(x)


def test_a_rehearsal_runs_every_layers_experts_and_sends_nothing(folder):
    def work(placement, transport):
        backend = CpuBackend(1)
        model = load_decoder(folder, backend, EveryRowToEveryRank(placement, transport))
        with patch.object(backend, "expert_outputs", wraps=backend.expert_outputs) as run:
            model.rehearse_experts(9)
        assert [len(call.args[1]) for call in run.call_args_list] == [9, 9]
        assert not transport.sent.collectives

    on_threads(work, 4)


@pytest.mark.parametrize(("layout", "exchange"), layouts(2))
def test_one_term_that_does_not_fit_makes_its_whole_row_nan(layout, exchange, tmp_path):
    """In slices, only one member meets that term."""

    def enlarge(tensors):
        tensors["model.layers.1.mlp.experts.2.down_proj.weight"][5] *= 1e12

    edit_tensors(folder := write_checkpoint("qwen3_moe", tmp_path), enlarge)
    with using(exchange):
        first, *_ = assert_layer_equals_plain(folder, layout, rows(12), [12, 0][: layout.homes])
    chose_it = (first.choices == 2).any(1)
    assert 0 < chose_it.sum() < 12
    assert torch.equal(first.normed.isnan(), chose_it[:, None].expand(-1, HIDDEN))


class SixteenBits(CpuBackend):
    """Takes rows and gives outputs in 16 bits, as a GPU does."""

    def route(self, x, *others):
        return super().route(x.float(), *others)

    def expert_outputs(self, x, *others):
        return super().expert_outputs(x.float(), *others).bfloat16()


@pytest.mark.parametrize(("ranks", "most_bytes"), [(8, 210_000), (64, 240_000)])
def test_the_bytes_for_a_row_of_deepseek(ranks, most_bytes):
    """The experts' inner size never travels, so it is made tiny."""
    torch.manual_seed(0)
    model, packer, counts = read_config(DEEPSEEK), CpuBackend(1), [128 // ranks] * ranks
    spec, hidden, held = experts_of(model), model.hidden_size, model.experts // ranks
    rule, planned = spec.routing, ExpertTraffic(spec, hidden, Layout(ranks), 2)
    grouping = torch.zeros(spec.experts), rule.groups, rule.kept_groups
    router = Router(pack(packer, weights(spec.experts, hidden)), spec.experts, 8, True, *grouping)
    stacks = (
        pack(packer, weights(held, 4, hidden), gated=SILU),
        pack(packer, weights(held, hidden, 2)),
    )
    x = torch.randn(sum(counts), hidden).bfloat16().split(counts)

    def work(placement, transport):
        backend, shares, own = SixteenBits(1), placement.shares(spec.experts), x[placement.rank]
        layer = ShardedExperts(
            backend,
            ExpertRouter(backend, router, None),
            ExpertStacks(shares[placement.rank].start, *stacks),
            EveryRowToEveryRank(placement, transport),
            FixedPlaces(spec.experts),
            planned.most_dense_rows,
        )
        layer.add_to(Residual(backend, own.float()), own, SharedRows(counts), 1.0)
        return transport.sent.nbytes

    # Groups keep a row's experts on fewer ranks than even routing would.
    counted = sum(on_threads(work, ranks)) / sum(counts)
    assert 100_000 < counted <= planned.of_pass(sum(counts)).row_bytes <= most_bytes


@pytest.mark.parametrize(("layout", "exchange"), layouts(4))
def test_each_home_logs_its_own_rows_experts(folder, layout, exchange):
    shape = {"layers": 2, "top_k": FAMILIES["qwen3_moe"]["num_experts_per_tok"]}
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 32}
    launch = Launch(model={"folder": str(folder), "routed_experts": shape}, limits=limits)

    def log_of(dispatcher, start, homes):
        model = load_model(launch, read_config(folder), CpuBackend(1), dispatcher).model
        model.caches.allocate(4)
        logits_of_a_reply(Executor(model), start, range(homes), homes)
        return model.routing_log.rows

    def work(placement, transport):
        return log_of(EveryRowToEveryRank(placement, transport), placement.home, placement.homes)

    with using(exchange):
        logs = on_threads(work, *sizes(layout))[:: layout.home_ranks]
    for home, log in enumerate(logs):
        assert log.any()
        assert torch.equal(log, log_of(Alone(), home, 1))


def replies_over_both_transports(folder, backend, shared, placement, store):
    """Shapes come again, so over shared memory the dense passes are recorded and then replayed."""
    replies = []
    for transport in shared, join_gloo(placement, store):
        with using("both"):
            model = load_decoder(folder, backend, EveryRowToEveryRank(placement, transport))
        passes = Replays(model, backend.record) if transport is shared else None
        for homes in [range(placement.homes)] * 3 + [[0]]:
            executor = Executor(model, unpadded=passes)
            logits = logits_of_a_reply(executor, placement.home, homes, placement.homes)
            replies.append(logits.numpy())
    return replies


@pytest.mark.parametrize(("ranks", "home_ranks"), [(3, 1), (4, 2)])
def test_the_exchanges_between_real_processes(folder, ranks, home_ranks, tmp_path):
    work = partial(replies_over_both_transports, folder)
    with running(work, ranks, tmp_path, home_ranks=home_ranks) as processes:
        by_rank = [answers.recv() for _, answers in processes]
    for home, replies in enumerate(by_rank[::home_ranks]):
        plain = logits_of_a_reply(load_executor(folder), home).numpy()
        assert [np.array_equal(each, plain) for each in replies] == [True, True, True, not home] * 2


def steps_in_a_recording(folder, backend, shared, placement, _):
    layer = load_layer(folder, backend, EveryRowToEveryRank(placement, shared))
    residual, x, norm = Residual(backend, rows(2)), rows(2), Norm(torch.ones(HIDDEN), 1e-6)

    def forward():
        layer.add_to(residual, x, SharedRows([2]), 1.0)
        return residual.normed(norm)

    forward()  # Only a pass's first block cuts this member's columns out of the residual.
    return len(backend.record(forward).steps)


def test_sliced_experts_replay_as_one_run_of_kernels(folder, tmp_path):
    work = partial(steps_in_a_recording, folder)
    with running(work, 2, tmp_path, home_ranks=2, slices_experts=True) as processes:
        assert [answers.recv() for _, answers in processes] == [1, 1]
