"""The promise, on real clusters: every row of logits has the bits that plain decoding gives it."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.cluster.client import PacelineError
from tests.checkpoints import VOCAB_SIZE, edit_json
from tests.support.clusters import assert_equals_plain, essence, layout, record, running_cluster
from tests.support.responses import join_responses

rng = random.Random(0)


def random_tokens(count):
    return rng.choices(range(2, VOCAB_SIZE), k=count)


SHARED = random_tokens(50)
PROMPTS = [
    *(random_tokens(length) for length in (1, 2, 15, 16, 17, 90)),
    *(SHARED + random_tokens(length) for length in (1, 14, 30)),
    random_tokens(6) * 5,
]
MIXED = [(prompt, {"max_tokens": 70, "ignore_eos": True}) for prompt in PROMPTS]
# Right for j of k drafts: every j for a few k, and the extremes of the widest verify.
SCRIPTS = [(j, k) for k in (0, 1, 2, 3, 7) for j in range(k + 1)] + [(0, 31), (30, 31), (31, 31)]
SCRIPTED = [(random_tokens(9), {"max_tokens": 34, "ignore_eos": True}) for _ in SCRIPTS]
TIGHT = {"kv_cache_tokens": 176}
CONFIGURATIONS = [
    {**layout("one"), "threads": 2, "max_num_batched_tokens": 33, **TIGHT},
    {**layout("dp2"), "threads": 1, "max_num_batched_tokens": 512, **TIGHT},
    {**layout("tp2"), "threads": 2, "max_num_batched_tokens": 7, "run_ahead": False},
    {**layout("dp3"), "threads": 1, "max_num_batched_tokens": 48, **TIGHT},
    {**layout("tp3 ep"), "threads": 2, "max_num_batched_tokens": 512},
]


@pytest.fixture(scope="module")
def plain_mixed(plain):
    replies, logits = record(plain, plain.one_by_one, MIXED)
    assert len(logits) == 70 * len(MIXED)
    assert len({token for reply in replies for token in reply.choices[0].token_ids}) > 100
    return replies, logits


@pytest.fixture(scope="module")
def plain_scripted(plain):
    return record(plain, plain.one_by_one, SCRIPTED)


@pytest.fixture(scope="module", params=CONFIGURATIONS, ids=lambda flags: str([*flags.values()]))
def flags(request):
    return request.param


@pytest.fixture(scope="module")
def fast(granite, flags):
    with running_cluster(granite, max_drafts=31, adaptive_drafts=False, **flags) as cluster:
        yield cluster


def test_in_a_batch_in_chunks_and_after_preemption(fast, flags, plain_mixed):
    assert_equals_plain(record(fast, fast.all_at_once, MIXED), plain_mixed)
    assert (fast.metric("vllm:num_preemptions_total") > 0) == ("kv_cache_tokens" in flags)
    fast.assert_clean()


def test_alone_with_a_warm_cache(fast, plain_mixed):
    replies, logits = record(fast, fast.one_by_one, MIXED)
    assert_equals_plain((replies, logits), plain_mixed)
    assert [reply.usage.cached_tokens >= 48 for reply in replies[7:9]] == [True, True]


def test_with_a_drafter_right_for_every_j_of_k(fast, flags, plain_scripted):
    fast.set_scripts(
        [
            {"tokens": [*prompt, *reply.choices[0].token_ids], "right": j, "count": k}
            for (prompt, _), reply, (j, k) in zip(SCRIPTED, plain_scripted[0], SCRIPTS, strict=True)
        ]
    )
    assert_equals_plain(record(fast, fast.all_at_once, SCRIPTED), plain_scripted)
    # Each with a salt of its own, so that no earlier reply supplies drafts.
    unseen = [(prompt, options | {"cache_salt": str(prompt)}) for prompt, options in SCRIPTED]
    replies, logits = record(fast, fast.one_by_one, unseen)
    assert_equals_plain((replies, logits), plain_scripted)
    for (j, k), reply in zip(SCRIPTS, replies, strict=True):
        # The 33 tokens after the first come j + 1 at a time.
        if k < -(-flags["max_num_batched_tokens"] // flags["data_parallel_size"]):  # a home's rows
            assert reply.usage.accepted_draft_tokens == 33 - -(-33 // (j + 1))
            assert (reply.usage.draft_tokens > 0) == (k > 0)
    fast.assert_clean()


def test_a_dense_model_on_two_ranks(llama):
    with running_cluster(llama, plain=True) as plain:
        expected = record(plain, plain.one_by_one, MIXED)
    with running_cluster(llama, ranks=2, max_num_batched_tokens=20, **TIGHT) as fast:
        assert_equals_plain(record(fast, fast.all_at_once, MIXED), expected)


def test_the_comparison_notices_the_last_bits_of_one_norm(granite_copy, plain_mixed):
    tensors = {k: v.clone() for k, v in load_file(granite_copy / "model.safetensors").items()}
    weight = tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    weight[:] = weight.nextafter(torch.tensor(9.0))  # a few of the rows then round the other way
    save_file(tensors, granite_copy / "model.safetensors")
    with running_cluster(granite_copy, plain=True) as nudged:
        replies, logits = record(nudged, nudged.one_by_one, MIXED)
    assert list(map(essence, replies)) == list(map(essence, plain_mixed[0]))
    with pytest.raises(AssertionError):
        assert_equals_plain((replies, logits), plain_mixed)


def test_a_row_that_is_not_finite_fails_only_its_request(granite_copy):
    tensors = {k: v.clone() for k, v in load_file(granite_copy / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][1] = 0
    tensors["model.embed_tokens.weight"][1] = torch.nan
    save_file(tensors, granite_copy / "model.safetensors")
    edit_json(granite_copy / "config.json", tie_word_embeddings=False)
    with running_cluster(granite_copy, ranks=2, adaptive_drafts=False) as cluster:
        prompt, options = MIXED[4]
        expected = cluster.client.generate(prompt, **options)
        # Every draft is the poisoned token too, and none of them may matter.
        tokens = [*prompt, *expected.choices[0].token_ids]
        cluster.set_scripts([{"tokens": tokens, "right": 1, "count": 3, "wrong": 1}])
        bystander = cluster.client.stream(prompt, **options)
        pieces = [next(bystander)]
        with pytest.raises(PacelineError, match="not finite"):
            cluster.client.generate([5, 1, 6])
        assert essence(join_responses([*pieces, *bystander])) == essence(expected)
        cluster.assert_clean()
