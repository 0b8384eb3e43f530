import pytest
import torch

from paceline.cluster.planning import fitting
from paceline.cluster.planning.memory import Budget
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from tests.checkpoints import write_checkpoint
from tests.support.nvidia import pretend_gpus


def test_each_gpu_gets_a_rank(granite, tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, 2)
    router, *ranks = fitting.plan_launches(str(granite), Settings())
    assert [(each.rank.HasField("gpu"), each.rank.gpu.index) for each in ranks] == [(1, 0), (1, 1)]
    assert (router.limits.kv_blocks, router.model.half_weights) == (0, False)
    with pytest.raises(StartupError, match="--ranks 3 is more than the 2 GPU"):
        fitting.plan_launches(str(granite), Settings(ranks=3))
    half = write_checkpoint("llama", tmp_path, dtype=torch.float16)
    assert fitting.plan_launches(str(half), Settings())[0].model.half_weights


def test_flags_that_name_a_drafter_that_is_not_there(granite, llama):
    for flags, message in (
        ({"speculate": "mtp"}, "no MTP head"),
        ({"speculate": "draft"}, "needs --draft-model"),
        ({"speculate": "dflash", "draft_model": str(llama)}, "of the kind draft"),
    ):
        with pytest.raises(StartupError, match=message):
            fitting.plan_launches(str(granite), Settings(device="cpu", **flags))


def test_a_hybrid_runs_more_sequences_on_more_homes(hybrid, monkeypatch):
    monkeypatch.setattr("paceline.cluster.planning.limits._HOST_STATE_BYTES", 1 << 20)
    one, four = (
        fitting.plan_launches(str(hybrid), Settings(device="cpu", data_parallel_size=homes))[
            0
        ].limits
        for homes in (1, 4)
    )
    assert 1 < one.max_num_seqs < 64
    assert four.max_num_seqs == 4 * one.max_num_seqs
    assert four.snapshots == one.snapshots == one.max_num_seqs


def test_a_context_that_was_asked_for_is_served_whole_or_refused(granite, monkeypatch):
    def limits(**flags):
        return fitting.plan_launches(str(granite), Settings(device="cpu", **flags))[0].limits

    with pytest.raises(StartupError, match="--max-model-len 500 does not fit in --kv-cache-t"):
        limits(max_model_len=500, kv_cache_tokens=256)
    assert limits(max_model_len=500, kv_cache_tokens=500).kv_blocks == 32
    monkeypatch.setattr(Budget, "kv_room", 400)
    assert (limits().kv_blocks, limits().least_kv_blocks) == (10, 0)
    assert limits(max_model_len=390).kv_blocks == limits(max_model_len=390).least_kv_blocks == 25
    with pytest.raises(StartupError, match=r"--max-model-len 401 does not fit: .* 400 tokens"):
        limits(max_model_len=401)


def test_the_defaults_give_way_to_limits_that_were_asked_for(granite):
    settings = Settings(device="cpu", max_num_seqs=1024, max_num_queued_reqs=3000)
    limits = fitting.plan_launches(str(granite), settings)[0].limits
    assert limits.max_num_batched_tokens == 1024
    assert limits.max_waiting == limits.max_open_choices == 3000
