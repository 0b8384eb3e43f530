"""Published shapes, with random weights, start with default flags and keep the promise."""

import random
import shutil

import pytest
import torch

from benchmarks.loads import SHAPES
from paceline.worker.config.families.registry import read_config
from tests.checkpoints import edit_json
from tests.gpu.places import GPUS, REHEARSAL, gpu_cluster, needs_a_gpu
from tests.support.clusters import essence

pytestmark = [
    pytest.mark.gpu_path,
    pytest.mark.timeout(200),  # a first start compiles every kernel, one at a time
    needs_a_gpu,
]
qwens = pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.5-35b-a3b"])
# For a rehearsal.
NARROW = {"vocab_size": 400, "hidden_size": 64, "moe_intermediate_size": 16, "num_hidden_layers": 4}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
NARROW |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "global_head_dim": 32}
# Decode alone; a captured prefill; an eager one; and more than one step.
PROMPT_TOKENS = 1, 40, 700, 1500, *[5000] * bool(GPUS)
OPTIONS = {"max_tokens": 24, "ignore_eos": True, "logprobs": 2}
SAMPLED = {"temperature": 1, "top_p": 0.9, "top_k": 50, "seed": 1}


def shape_of(name, folder, **changes):
    shape = shutil.copytree(SHAPES / name, folder / name)
    edit_json(shape / "config.json", **(NARROW if REHEARSAL else {}) | changes)
    return shape


def assert_alone_equals_together(shape, **flags):
    rng, vocabulary = random.Random(0), range(read_config(shape).vocab_size)
    requests = [
        (rng.choices(vocabulary, k=tokens), OPTIONS | sampling)
        for tokens in PROMPT_TOKENS
        for sampling in ({}, SAMPLED)
    ]
    with gpu_cluster(shape, load_format="dummy", faults="no-record", **flags) as cluster:
        print(shape.name, cluster.client.server_info())
        together, alone = cluster.all_at_once(requests), cluster.one_by_one(requests)
        assert cluster.metric("paceline:restarts_total") == 0
    assert {reply.usage.completion_tokens for reply in together} == {OPTIONS["max_tokens"]}
    assert list(map(essence, together)) == list(map(essence, alone))


@qwens
def test_four_layers_with_no_prefix_cache(name, tmp_path):
    shape = shape_of(name, tmp_path, num_hidden_layers=4)
    assert_alone_equals_together(shape, ranks=1, kv_cache_tokens=16384, prefix_cache=False)


@pytest.mark.parametrize("name", ["gpt-oss-20b", "gemma-4-26b-a4b", "glm-4.7-flash"])
def test_windows_and_latents_in_two_layers(name, tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"]} if "glm" not in name else {}
    shape = shape_of(name, tmp_path, num_hidden_layers=2, **kinds)
    assert_alone_equals_together(shape, ranks=1, kv_cache_tokens=16384, prefix_cache=False)


@qwens
def test_the_whole_model(name, tmp_path):
    shape = shape_of(name, tmp_path)
    weights = read_config(shape).weight_bytes()
    if GPUS and weights > 0.85 * GPUS * torch.cuda.get_device_properties(0).total_memory:
        pytest.skip(f"{weights / 1e9:.0f} GB of weights do not fit")
    assert_alone_equals_together(shape, kv_cache_tokens=None)
