"""Clusters on the Triton backend equal their own plain run, bit for bit."""

import random
import shutil

import pytest
import torch
import transformers

from paceline.cluster.planning import fitting
from paceline.proto.control_pb2 import Limits
from paceline.proto.wire_pb2 import BlockChange, Span, Verify
from paceline.worker.parallel.dispatch import EveryRowToEveryRank
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import TorchTransport
from paceline.worker.runtime.executor import Executor
from paceline.worker.runtime.graphs import StepGraphs
from tests.support.clusters import assert_equals_plain, essence, record, running_cluster
from tests.support.drafters import DflashOracle, MtpOracle
from tests.support.features import draw_request
from tests.support.in_process import all_logits, load_executor

pytestmark = [pytest.mark.gpu_path, pytest.mark.timeout(900)]
GPUS = torch.cuda.device_count()
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="no GPU: CUDA graphs, NCCL and two CUDA ranks")
SMALL = {"max_num_seqs": 4, "max_drafts": 3, "max_num_batched_tokens": 16}
DEVICE = {"device": "cuda", **SMALL} if GPUS else {"faults": "interpreter", **SMALL}
SAMPLED = {"temperature": 1, "top_p": 0.9, "seed": 1, "logprobs": 2, "presence_penalty": 1}
REQUESTS = [(list(range(9, 28)), {"max_tokens": 7}), ([5, 6], {"max_tokens": 7, **SAMPLED})]
if GPUS:
    REQUESTS += [([7, token], {"max_tokens": 99, "ignore_eos": True}) for token in range(9)]
    DRAWN = (draw_request(random.Random(seed)) for seed in range(60))
    REQUESTS += [each for each in DRAWN if "min_tokens" not in each[1]]


@pytest.fixture(scope="module")
def expected(granite):
    with running_cluster(granite, plain=True, enforce_eager=True, **DEVICE) as cluster:
        return record(cluster, cluster.one_by_one, REQUESTS)


def assert_speculation_equals_plain(cluster, expected):
    cluster.set_scripts(
        [
            {"tokens": [*prompt, *reply.choices[0].token_ids], "right": 2, "count": 3}
            for (prompt, _), reply in zip(REQUESTS, expected[0], strict=True)
        ]
    )
    assert_equals_plain(record(cluster, cluster.all_at_once, REQUESTS), expected)
    assert cluster.metric("vllm:spec_decode_num_accepted_tokens_total") >= 4


def test_a_tiny_moe_is_close_to_the_cpu(granite, backend):
    tokens = list(range(20, 40))
    logits = all_logits(load_executor(granite, backend.backend), tokens).cpu()
    errors = (logits - all_logits(load_executor(granite), tokens)).abs().amax(1)
    # The median, as a rounding can send a row to another expert.
    assert errors.median() < 50 * torch.finfo(backend.dtype).eps


def test_a_hybrid_drafts_with_each_model_drafter(hybrid, tmp_path):
    target = shutil.copytree(hybrid, tmp_path / "target")
    MtpOracle(target)
    drafters = [None]
    if hasattr(transformers, "MuseGlimmerAssistantModel"):
        DflashOracle(target, tmp_path / "dflash", second=True)
        drafters.append(str(tmp_path / "dflash"))
    requests = REQUESTS if GPUS else [([5, 6], {"max_tokens": 4})]
    with running_cluster(target, plain=True, enforce_eager=True, **DEVICE) as plain:
        expected = record(plain, plain.one_by_one, requests)
    for draft_model in drafters:
        flags = {"draft_model": draft_model, "adaptive_drafts": False, **DEVICE}
        with running_cluster(target, ranks=1, **flags) as cluster:
            assert_equals_plain(record(cluster, cluster.all_at_once, requests), expected)
            assert cluster.metric("vllm:spec_decode_num_draft_tokens_total")


def test_speculation_in_padded_steps_equals_plain(granite, expected):
    with running_cluster(granite, ranks=1, adaptive_drafts=False, **DEVICE) as cluster:
        assert_speculation_equals_plain(cluster, expected)


@needs_a_gpu
@pytest.mark.parametrize("ranks", range(1, min(GPUS, 2) + 1))
def test_fed_steps_and_a_pool_sized_from_free_memory(granite, expected, ranks):
    flags = {**DEVICE, "kv_cache_tokens": None, "gpu_memory_utilization": 0.1, "speculate": "off"}
    with running_cluster(granite, ranks=ranks, faults="busy-gpu no-record", **flags) as cluster:
        replies = cluster.all_at_once(REQUESTS)
        assert list(map(essence, replies)) == list(map(essence, expected[0]))
        assert cluster.metric("paceline:steps_total", fed="true") > 0
        assert cluster.client.server_info().ranks[0].kv_cache_tokens > 100_000


@needs_a_gpu
def test_two_cuda_ranks_equal_one(granite, expected, monkeypatch):
    def share_one_gpu(launch):
        if launch.HasField("rank") and GPUS == 1:
            launch.rank.gpu.index, launch.rank.gpu.shared = 0, True

    monkeypatch.setattr(fitting, "count_gpus", lambda: 2)
    flags = {"ranks": 2, "adaptive_drafts": False, **DEVICE}
    with running_cluster(granite, edit=share_one_gpu, **flags) as cluster:
        assert_speculation_equals_plain(cluster, expected)


@needs_a_gpu
def test_graphs_with_nccl_collectives_equal_eager_steps(granite, backend, tmp_path):
    from paceline.worker.runtime.cuda import GraphCapture

    device, store = backend.backend.device, torch.distributed.HashStore()
    group = EveryRowToEveryRank(
        Placement(), TorchTransport.join("nccl", Placement(), device, store)
    )
    try:
        eager = load_executor(granite, backend.backend)
        model = load_executor(granite, backend.backend, group).model
        limits = Limits(max_model_len=400, **SMALL)
        replaying = Executor(model, StepGraphs(model, limits, GraphCapture()))
        for position, width in (0, 3), (3, 1), (4, 9), (13, 16):
            tokens = range(position, position + width)
            span = Span(position=position, width=width, tokens=tokens, output_rows=width)
            verify = Verify(spans=[span], blocks=[BlockChange(ids=[5, 2])])
            logits = eager.forward(verify)
            verify.bucket = replaying.graphs.bucket_for(width)
            assert torch.equal(replaying.forward(verify), logits)
    finally:
        replaying = None  # NCCL will not shut down while a graph holds its kernels
        torch.distributed.destroy_process_group()
