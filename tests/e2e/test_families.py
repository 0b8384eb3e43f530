"""Every family equals plain bit for bit, and recurrent state survives all that can befall it."""

import random
from functools import partial

import pytest

from tests.checkpoints import FAMILIES, VOCAB_SIZE, make_fp8, write_checkpoint
from tests.support.clusters import assert_equals_plain, record, running_cluster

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
RANKS = {"qwen2": [3], "qwen3": [2], "qwen3_5": [2], "qwen3_5_moe": [1, 2, 3]}


def scripts_for(replies):
    """The pattern goes round, for as long as the drafts have room."""
    scripts = []
    for (prompt, _), reply in zip(REQUESTS, replies, strict=True):
        tokens, seen = [*prompt, *reply.choices[0].token_ids], len(prompt) + 1
        for right, count in PATTERN * 4:
            scripts.append({"tokens": tokens, "until": seen, "right": right, "count": count})
            seen += right + 1
    return scripts


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        *((family, "16-bit") for family in sorted(FAMILIES.keys() - {"granitemoe", "llama"})),
        ("granitemoe", "int8"),
        ("qwen3_5_moe", "int4"),
        ("qwen3_moe", "fp8"),
    ],
)
def test_a_family_equals_plain(family, weights, tmp_path, request):
    folder = write_checkpoint(family, tmp_path)
    if weights == "fp8":
        make_fp8(folder)
    start = partial(running_cluster, folder, quantization=weights if "int" in weights else "none")
    with start(plain=True) as plain:
        expected = record(plain, plain.one_by_one, REQUESTS)
        assert plain.client.server_info().quantization == weights.replace("16-bit", "none")
    every_count = request.config.getoption("--every-rank-count")
    for ranks in [1, 2, 3] if every_count else RANKS.get(family, [3]):
        faults = "buckets busy-device" if ranks == 2 else ""
        with start(ranks=ranks, max_drafts=7, faults=f"deferred {faults}", **FLAGS) as fast:
            fast.set_scripts(scripts_for(expected[0]))
            warm = record(fast, fast.one_by_one, REQUESTS)
            assert_equals_plain(warm, expected)
            assert warm[0][2].usage.cached_tokens == 32
            steps = list(warm[0][0].usage.steps_by_accepted_drafts)
            # A fed step has no drafts, and one follows the step without.
            assert all(steps[right] for right in ((3, 7) if faults else (0, 3, 7)))
            replies, logits = record(fast, fast.all_at_once, REQUESTS * 2)
            assert_equals_plain((replies, logits), (expected[0] * 2, expected[1]))
            assert fast.metric("vllm:num_preemptions_total")
            assert fast.metric("paceline:over_runs_total")
            fast.assert_clean()


@pytest.mark.parametrize("fault", ["no-replay", "no-snapshots"])
def test_the_comparison_notices_stale_recurrent_state(hybrid, fault):
    with running_cluster(hybrid, faults=fault, **FLAGS) as faulty:
        alone = [(p, {**o, "max_drafts": 0, "cache_salt": str(p)[-50:]}) for p, o in REQUESTS]
        expected = record(faulty, faulty.one_by_one, alone)
        faulty.set_scripts(scripts_for(expected[0]))
        with pytest.raises(AssertionError):
            assert_equals_plain(record(faulty, faulty.one_by_one, REQUESTS), expected)
