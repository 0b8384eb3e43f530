"""Experts move between real ranks while they serve, and no stream can tell."""

import pytest

from tests.checkpoints import write_checkpoint
from tests.support.clusters import assert_equals_plain, essence, record, running_cluster
from tests.support.drafters import MtpOracle
from tests.support.faults import mixed_requests, restarts, stream_through

REQUESTS = mixed_requests(8, 100)
EAGER_TO_MOVE = {"num_redundant_experts": 2, "window_size": 12, "step_interval": 4}
FLAGS = {"enable_eplb": True, "eplb_config": EAGER_TO_MOVE, "data_parallel_size": 2}


def moves(cluster):
    return cluster.metric("paceline:expert_moves_total")


@pytest.mark.parametrize(
    ("layout", "faults"),
    [
        ({"speculate": "self"}, "sparse"),
        ({"tensor_parallel_size": 2}, "buckets busy-device"),
    ],
    ids=["replays, the sparse exchange and a shadow", "graphs, fed steps and Gloo"],
)
def test_replies_and_logits_equal_plain(granite, plain, layout, faults):
    expected = record(plain, plain.one_by_one, REQUESTS)
    with running_cluster(
        granite, faults=f"shuffled-experts {faults}", **FLAGS, **layout
    ) as cluster:
        assert_equals_plain(record(cluster, cluster.all_at_once, REQUESTS), expected)
        assert moves(cluster) >= 10


def test_an_mtp_head_keeps_its_places(tmp_path):
    MtpOracle(folder := write_checkpoint("qwen3_5_moe", tmp_path))
    with running_cluster(folder, plain=True) as plain:
        expected = list(map(essence, plain.one_by_one(REQUESTS[:4])))
    with running_cluster(folder, speculate="mtp", faults="shuffled-experts", **FLAGS) as cluster:
        assert list(map(essence, cluster.all_at_once(REQUESTS[:4]))) == expected
        assert cluster.metric("vllm:spec_decode_num_draft_tokens_total")
        assert moves(cluster)


def test_a_kill_during_a_move_loses_nothing(granite, plain):
    expected = list(map(essence, plain.one_by_one(REQUESTS)))
    with running_cluster(granite, faults="shuffled-experts dies-in-a-move", **FLAGS) as cluster:
        assert stream_through(cluster.client, REQUESTS, None, 0) == expected
        assert restarts(cluster) == 1
        assert moves(cluster) >= 2


def test_moves_even_out_a_narrow_load_and_routed_experts_stay_the_same(granite):
    """One token, over and over, goes to the same few experts."""
    request = {"max_tokens": 100, "logit_bias": {7: 100}, "return_routed_experts": True}
    flags = {"speculate": "off", "enable_return_routed_experts": True}

    def imbalance_and_routing(cluster):
        names = "paceline:busiest_expert_choices_total", "paceline:expert_choices_total"
        before = list(map(cluster.metric, names))
        replies = cluster.all_at_once([([7], request)] * 8)
        busiest, total = (cluster.metric(n) - old for n, old in zip(names, before, strict=True))
        return 2 * busiest / total, {reply.choices[0].routed_experts for reply in replies}

    with running_cluster(granite, data_parallel_size=2, **flags) as fixed:
        uneven, routing = imbalance_and_routing(fixed)
        assert moves(fixed) == 0
    with running_cluster(granite, **flags, **FLAGS) as cluster:
        assert imbalance_and_routing(cluster)[1] == routing
        even, moved_routing = imbalance_and_routing(cluster)
    assert moved_routing == routing
    assert uneven > 1.3
    assert even - 1 < (uneven - 1) / 2
