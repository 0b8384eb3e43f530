from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.inference_pb2_grpc import InferenceStub
from tests.support.clusters import frozen_worker, wait_until


def test_metrics_agree_with_a_reply_and_never_wait_on_a_step(cluster, channel):
    names = [
        "vllm:generation_tokens_total",
        "vllm:request_generation_tokens_sum",
        "vllm:spec_decode_num_draft_tokens_total",
        "paceline:draft_tokens_per_pos_total",
        "vllm:spec_decode_num_accepted_tokens_per_pos_total",
        "vllm:spec_decode_num_drafts_total",
        "vllm:time_to_first_token_seconds_count",
    ]
    cluster.assert_clean()
    before = list(map(cluster.metric, names))
    usage = cluster.client.generate([7] * 20, max_tokens=60, logit_bias={7: 100}).usage
    drafts = usage.draft_tokens, usage.draft_tokens, usage.accepted_draft_tokens
    expected = [60, 60, *drafts, sum(usage.steps_by_accepted_drafts), 1]
    assert usage.accepted_draft_tokens
    assert [cluster.metric(n) - old for n, old in zip(names, before, strict=True)] == expected
    with frozen_worker(cluster):
        stream = InferenceStub(channel).GenerateStream(GenerateRequest(text="The dog"))
        wait_until(lambda: cluster.metric("paceline:rank_kv_cache_usage") > 0)
    stream.cancel()


def test_expert_load_counts_every_routed_row(plain):
    before = plain.metric("paceline:expert_choices_total")
    plain.client.generate([5] * 10, max_tokens=4, ignore_eos=True)
    # Three choices a row. Of the prompt, only the last row goes through the second layer's.
    assert plain.metric("paceline:expert_choices_total") - before == 3 * (13 + 4)
