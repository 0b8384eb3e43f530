"""What a GPU changes outside its kernels: choosing it, sizing the pool, and random weights."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from paceline.cluster.planning import fitting
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.leader import Supervisor
from paceline.common.errors import StartupError
from tests.checkpoints import write_checkpoint
from tests.support.clusters import essence, running_cluster
from tests.support.nvidia import pretend_gpus


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU")
def test_a_gpu_that_torch_cannot_use_is_no_reason_to_use_the_cpu(granite, monkeypatch):
    pretend_gpus(monkeypatch, 2)
    settings = Settings(ranks=1, grpc_port=0, http_port=0)
    node = Supervisor(fitting.plan_launches(str(granite), settings), settings)
    with node as cluster, pytest.raises(StartupError, match="CUDA build of torch"):
        cluster.wait_until_serving()


def unsized(launch):
    launch.limits.kv_blocks = 0


def test_the_pool_is_what_the_fullest_rank_has_room_for(granite):
    with running_cluster(
        granite, data_parallel_size=2, faults="small-gpu", edit=unsized
    ) as cluster:
        info = cluster.client.server_info()
        assert [info.max_model_len, *(rank.kv_cache_tokens for rank in info.ranks)] == [160] * 3
        assert cluster.client.generate([5], ignore_eos=True).usage.completion_tokens == 159
    refused = pytest.raises(StartupError, match="4096 does not fit: the GPU has room for 160")
    with refused, running_cluster(granite, faults="small-gpu"):
        pass


def test_members_with_unequal_blocks_agree_on_the_fewest(tmp_path):
    """The second has twice the memory, and twice the KV heads."""
    folder = write_checkpoint("granitemoe", tmp_path, num_key_value_heads=3)
    flags = {"tensor_parallel_size": 2, "faults": "small-gpu", "edit": unsized}
    with running_cluster(folder, **flags) as cluster:
        assert [rank.kv_cache_tokens for rank in cluster.client.server_info().ranks] == [320] * 2


def test_random_weights_need_only_a_config(llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    replies = []
    for ranks in (1, 2):
        with running_cluster(tmp_path, ranks=ranks, load_format="dummy") as cluster:
            replies.append(essence(cluster.client.generate("Hello", max_tokens=9, logprobs=2)))
    assert replies[0] == replies[1]


def test_the_gpu_benchmark_prints_every_table_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "benchmarks/shapes/tiny"]
    text = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    tables = [each.splitlines() for each in text.split("\n\n") if each.startswith("|")]
    titles = [table[0].split()[1].rstrip(",") for table in tables]
    assert titles == ["Paceline", "Beside", "Among", "By", "By", "By", "transformers"]
    assert [len(table) - 2 for table in (*tables[:3], tables[-1])] == [3, 1, 2, 3]
