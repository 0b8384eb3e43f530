"""Every family equals plain bit for bit: its caches survive all that can befall them."""

import random
from functools import cache, partial
from itertools import cycle

import pytest

from paceline.proto.limits import blocks_for_chunks, blocks_for_one
from tests.checkpoints import FAMILIES, VOCAB_SIZE, make_fp8, write_checkpoint
from tests.support.clusters import assert_equals_plain, homes_in, layout, record, running_cluster
from tests.support.faults import restarts
from tests.support.servers import two_nodes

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
AS_GPUS = "buckets busy-device"
# One model for each kind of cache. `make test-ranks` takes the first four through every layout.
ONE_OF_EACH_CACHE = [
    ("granitemoe", "int8", "dp3", "deferred sparse"),
    ("deepseek_v3", "16-bit", "tp3 ep", "sparse"),
    ("gpt_oss", "16-bit", "tp2", AS_GPUS),
    ("qwen3_5_moe", "16-bit", "dp2", AS_GPUS),
    ("qwen3_5_moe", "int4", "tp3", "deferred"),
]
OTHER_MODELS = [each for each in EVERY_MODEL if each not in {c[:2] for c in ONE_OF_EACH_CACHE}]
ROTATION = [
    ("tp2", "deferred"),
    ("dp2", AS_GPUS),
    ("tp2 ep", "deferred sparse"),
    ("tp3", ""),
    ("dp2 tp2", "sparse"),
    ("tp2 ep", AS_GPUS),
    ("dp2", "deferred"),
]
EVERY_LAYOUT = [
    "one",
    *(f"tp{ranks}{experts}" for ranks in (2, 3, 4, 8) for experts in ("", " ep")),
    *(f"dp{ranks}" for ranks in (2, 3, 4, 8)),
    *("dp2 tp2", "dp2 tp4", "dp4 tp2"),
]
# Each of 8 ranks needs a head and an expert.
FOR_EIGHT = {
    "granitemoe": {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 192},
    "deepseek_v3": {"num_attention_heads": 9, "num_key_value_heads": 9},
    "gpt_oss": {"num_attention_heads": 10, "num_local_experts": 9},
    "qwen3_5_moe": {"num_attention_heads": 8, "num_experts": 9, "linear_num_value_heads": 8},
}


def every_case():
    """In each layout the models take turns at the rigs, and at two nodes if the ranks halve."""
    for turn, (family, weights, *_) in enumerate(ONE_OF_EACH_CACHE[:4]):
        for index, name in enumerate(EVERY_LAYOUT, turn):
            ranks = homes_in(name) * layout(name)["tensor_parallel_size"]
            faults = (AS_GPUS, "sparse", "deferred sparse", "")[index % 4]
            nodes = 2 if index % 4 == 1 and ranks % 2 == 0 else 1
            yield family, weights, name, faults, nodes


def pytest_generate_tests(metafunc):
    if metafunc.function is test_a_family_equals_plain:
        cases = [(*each, 1) for each in ONE_OF_EACH_CACHE]
        if metafunc.config.getoption("--every-layout"):
            cases = every_case()
        metafunc.parametrize(("family", "weights", "name", "faults", "nodes"), list(cases))


def scripts_for(replies, requests=REQUESTS):
    """The pattern goes round, for as long as the drafts have room."""
    scripts = []
    for (prompt, _), reply in zip(requests, replies, strict=True):
        tokens, seen = [*prompt, *reply.choices[0].token_ids], len(prompt) + 1
        for right, count in PATTERN * 4:
            scripts.append({"tokens": tokens, "until": seen, "right": right, "count": count})
            seen += right + 1
    return scripts


def starter(family, weights, folder, **sizes):
    """Writes the model, and returns what starts a cluster on it."""
    write_checkpoint(family, folder, **sizes)
    if weights == "fp8":
        make_fp8(folder)
    return partial(running_cluster, folder, quantization=weights if "int" in weights else "none")


def plain_record(start, weights, requests):
    with start(plain=True) as plain:
        assert plain.client.server_info().quantization == weights.replace("16-bit", "none")
        return record(plain, plain.one_by_one, requests)


@pytest.fixture(scope="module")
def with_plains_record(tmp_path_factory, pytestconfig):
    @cache
    def prepare(family, weights):
        sizes = FOR_EIGHT[family] if pytestconfig.getoption("--every-layout") else {}
        start = starter(family, weights, tmp_path_factory.mktemp(family), **sizes)
        return start, plain_record(start, weights, REQUESTS)

    return prepare


def flags_for(name, faults):
    """A home has 20 rows in a step, however many homes there are."""
    flags = FLAGS | layout(name) | {"max_num_batched_tokens": 20 * homes_in(name), "max_drafts": 7}
    return flags | {"faults": f"scripted-death {faults}"}


def assert_survives_a_crowd_and_a_kill(fast, requests, expected, times):
    fast.kill_last_rank_after(8)
    for _ in range(10):  # In some orders of arrival, no sequence is preempted.
        replies, logits = record(fast, fast.all_at_once, requests * times)
        assert_equals_plain((replies, logits), (expected[0] * times, expected[1]))
        if fast.metric("vllm:num_preemptions_total"):
            break
    assert restarts(fast) == 1
    assert fast.metric("vllm:num_preemptions_total")
    assert fast.metric("vllm:spec_decode_num_accepted_tokens_total")


@pytest.mark.parametrize(
    ("family", "weights", "name", "faults"),
    [(*model, *case) for model, case in zip(OTHER_MODELS, cycle(ROTATION), strict=False)],
)
def test_no_layout_batch_draft_or_kill_changes_a_familys_bits(
    family, weights, name, faults, tmp_path
):
    start = starter(family, weights, tmp_path)
    # Any two of these start together, and outgrow the pool.
    requests = [(PROMPTS[index], {"max_tokens": 34, "ignore_eos": True}) for index in (6, 5, 3)]
    expected = plain_record(start, weights, requests)
    with start(**flags_for(name, faults) | {"kv_cache_tokens": 80}) as fast:
        fast.set_scripts(scripts_for(expected[0], requests))
        assert_survives_a_crowd_and_a_kill(fast, requests, expected, homes_in(name))


def test_a_family_equals_plain(family, weights, name, faults, nodes, with_plains_record):
    start, expected = with_plains_record(family, weights)
    group = {"followed": True, **two_nodes()} if nodes == 2 else {}
    with start(**flags_for(name, faults), **group) as fast:
        limits = fast.supervisor.wait_until_serving().limits
        assert (limits.home_ranks or 1) == layout(name)["tensor_parallel_size"]
        fast.set_scripts(scripts_for(expected[0]))
        warm = record(fast, fast.one_by_one, REQUESTS)
        assert_equals_plain(warm, expected)
        assert warm[0][2].usage.cached_tokens == 32
        steps = list(warm[0][0].usage.steps_by_accepted_drafts)
        # A fed step has no drafts, and one follows the step without.
        assert all(steps[right] for right in ((3, 7) if faults == AS_GPUS else (0, 3, 7)))
        assert_survives_a_crowd_and_a_kill(fast, REQUESTS, expected, -(-(homes_in(name) + 1) // 2))
        assert fast.metric("paceline:over_runs_total")
        assert bool(fast.metric("paceline:steps_total", fed="true")) == (faults == AS_GPUS)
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
