"""Every family equals plain bit for bit: its caches survive all that can befall them."""

import random
from functools import partial

import pytest

from paceline.proto.limits import blocks_for_chunks, blocks_for_one
from tests.checkpoints import FAMILIES, VOCAB_SIZE, make_fp8, write_checkpoint
from tests.support.clusters import assert_equals_plain, record, running_cluster
from tests.support.faults import restarts

rng = random.Random(1)
SHARED = rng.choices(range(2, VOCAB_SIZE), k=40)
PROMPTS = [SHARED + rng.choices(range(2, VOCAB_SIZE), k=n) for n in (20, 9, 30, 1, 8)] + [
    [7],
    [8] * 16,
]
# Ending at a stop id, the last is an over-run.
REQUESTS = [(prompt, {"max_tokens": 45, "ignore_eos": True}) for prompt in PROMPTS]
REQUESTS += [(SHARED[:17], {"max_tokens": 45, "stop_token_ids": range(0, VOCAB_SIZE, 5)})]
# Accept 3, no draft, reject all, accept all.
PATTERN = [(3, 6), (0, 0), (0, 5), (7, 7)]
FLAGS = {"kv_cache_tokens": 144, "max_num_batched_tokens": 40, "adaptive_drafts": False}
EVERY_MODEL = [
    *((family, "16-bit") for family in sorted(FAMILIES.keys() - {"granitemoe", "llama"})),
    ("granitemoe", "int8"),
    ("qwen3_5_moe", "int4"),
    ("qwen3_moe", "fp8"),
]
# One model for each kind of cache, with its count of ranks. `make test-ranks` takes all with all.
ONE_OF_EACH_CACHE = {
    ("granitemoe", "int8"): 3,
    ("deepseek_v3", "16-bit"): 3,
    ("gpt_oss", "16-bit"): 2,
    ("qwen3_5_moe", "16-bit"): 2,
    ("qwen3_5_moe", "int4"): 3,
}
ON_TWO_RANKS = {"qwen3", "qwen3_5", "hy_v3", "mimo_v2_flash"}


def pytest_generate_tests(metafunc):
    if metafunc.function is test_a_family_equals_plain:
        cases = [(*model, [ranks]) for model, ranks in ONE_OF_EACH_CACHE.items()]
        if metafunc.config.getoption("--every-rank-count"):
            cases = [(*model, [1, 2, 3]) for model in EVERY_MODEL]
        metafunc.parametrize(("family", "weights", "counts"), cases, ids=str)


def scripts_for(replies, requests=REQUESTS):
    """The pattern goes round, for as long as the drafts have room."""
    scripts = []
    for (prompt, _), reply in zip(requests, replies, strict=True):
        tokens, seen = [*prompt, *reply.choices[0].token_ids], len(prompt) + 1
        for right, count in PATTERN * 4:
            scripts.append({"tokens": tokens, "until": seen, "right": right, "count": count})
            seen += right + 1
    return scripts


def starter(family, weights, folder):
    """Writes the model, and returns what starts a cluster on it."""
    write_checkpoint(family, folder)
    if weights == "fp8":
        make_fp8(folder)
    return partial(running_cluster, folder, quantization=weights if "int" in weights else "none")


def plain_record(start, weights, requests):
    with start(plain=True) as plain:
        assert plain.client.server_info().quantization == weights.replace("16-bit", "none")
        return record(plain, plain.one_by_one, requests)


def gpu_like(ranks):
    """Two ranks behave as GPUs do."""
    return "buckets busy-device" if ranks == 2 else ""


@pytest.mark.parametrize(
    ("family", "weights"), [model for model in EVERY_MODEL if model not in ONE_OF_EACH_CACHE]
)
def test_ranks_batches_chunks_and_drafts_change_no_familys_bits(family, weights, tmp_path):
    start, ranks = starter(family, weights, tmp_path), 2 if family in ON_TWO_RANKS else 3
    requests = [(PROMPTS[index], {"max_tokens": 18, "ignore_eos": True}) for index in (0, 1, 5, 6)]
    expected = plain_record(start, weights, requests)
    with start(ranks=ranks, max_drafts=7, faults=f"deferred {gpu_like(ranks)}", **FLAGS) as fast:
        fast.set_scripts(scripts_for(expected[0], requests))
        assert_equals_plain(record(fast, fast.all_at_once, requests), expected)
        assert fast.metric("vllm:spec_decode_num_accepted_tokens_total")


def test_a_family_equals_plain(family, weights, counts, tmp_path):
    start = starter(family, weights, tmp_path)
    expected = plain_record(start, weights, REQUESTS)
    for ranks in counts:
        faults = gpu_like(ranks)
        rigs = f"deferred scripted-death {faults}"
        with start(ranks=ranks, max_drafts=7, faults=rigs, **FLAGS) as fast:
            fast.set_scripts(scripts_for(expected[0]))
            warm = record(fast, fast.one_by_one, REQUESTS)
            assert_equals_plain(warm, expected)
            assert warm[0][2].usage.cached_tokens == 32
            steps = list(warm[0][0].usage.steps_by_accepted_drafts)
            # A fed step has no drafts, and one follows the step without.
            assert all(steps[right] for right in ((3, 7) if faults else (0, 3, 7)))
            fast.kill_last_rank_after(15)
            replies, logits = record(fast, fast.all_at_once, REQUESTS * 2)
            assert_equals_plain((replies, logits), (expected[0] * 2, expected[1]))
            assert restarts(fast) == 1
            assert fast.metric("vllm:num_preemptions_total")
            assert fast.metric("paceline:over_runs_total")
            fast.assert_clean()


def with_windows_for_two(launch):
    launch.limits.window_blocks = blocks_for_chunks(launch.limits)
    launch.limits.window_blocks += 2 * blocks_for_one(launch.limits, 512)


def test_windows_pass_their_blocks_on_and_leave_no_trace(tmp_path):
    """The prompts are 20 windows long, and the pool holds fewer rows than one of them."""
    folder, long = write_checkpoint("gpt_oss", tmp_path), rng.choices(range(2, VOCAB_SIZE), k=420)
    requests = [(long[:n], {"max_tokens": 30, "ignore_eos": True}) for n in (420, 400, 410, 90)]
    with running_cluster(folder, plain=True) as plain:
        expected = record(plain, plain.one_by_one, requests)
    flags = {"max_num_batched_tokens": 40, "speculate": "self", "adaptive_drafts": False}
    with running_cluster(folder, edit=with_windows_for_two, max_drafts=4, **flags) as fast:
        assert fast.supervisor.wait_until_serving().limits.window_blocks * 16 < 400
        assert_equals_plain(record(fast, fast.all_at_once, requests), expected)
        prompt, options = requests[3]
        fast.client.generate(prompt, **options)
        assert fast.client.generate(prompt, **options).usage.cached_tokens == 80
        assert fast.metric("vllm:spec_decode_num_accepted_tokens_total")


@pytest.mark.parametrize("fault", ["no-replay", "no-snapshots"])
def test_the_comparison_notices_stale_recurrent_state(hybrid, fault):
    with running_cluster(hybrid, faults=fault, **FLAGS) as faulty:
        alone = [(p, {**o, "max_drafts": 0, "cache_salt": str(p)[-50:]}) for p, o in REQUESTS]
        expected = record(faulty, faulty.one_by_one, alone)
        faulty.set_scripts(scripts_for(expected[0]))
        with pytest.raises(AssertionError):
            assert_equals_plain(record(faulty, faulty.one_by_one, REQUESTS), expected)
