"""The 4-bit shadow shares the target's caches, and must leave no trace in them."""

import random

import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from tests.checkpoints import VOCAB_SIZE, edit_json, make_fp8, write_checkpoint
from tests.support.clusters import (
    assert_equals_plain,
    essence,
    layout,
    record,
    running_cluster,
)

SHARED = random.Random(0).choices(range(2, VOCAB_SIZE - 4), k=36)
GREEDY = {"max_tokens": 40, "ignore_eos": True}
SAMPLED = GREEDY | {"temperature": 0.8, "top_p": 0.9, "seed": 3}
REQUESTS = [(SHARED + [n] * n, SAMPLED if n % 2 else GREEDY) for n in (2, 3, 4, 5)] + [
    ([9], GREEDY)
]
FLAGS = {"speculate": "self", "kv_cache_tokens": 112, "max_num_batched_tokens": 24}
FLAGS |= {"suffix_cache": False, "max_drafts": 4}


@pytest.mark.parametrize(
    ("family", "name", "flags"),
    [
        ("qwen3_5_moe", "tp2", {"adaptive_drafts": False, "faults": "deferred"}),
        (
            "qwen3_5_moe",
            "one",
            {"adaptive_drafts": False, "faults": "buckets", "quantization": "int8"},
        ),
        ("granitemoe", "dp2 tp2", {"adaptive_drafts": False, "faults": "buckets busy-device"}),
        ("qwen3_moe", "dp2", {}),
    ],
)
def test_replies_are_plains_and_the_shadow_is_often_right(family, name, flags, tmp_path):
    folder = write_checkpoint(family, tmp_path, initializer_range=0.08)
    if family == "qwen3_moe":
        make_fp8(folder)
    quantization = flags.get("quantization", "none")
    with running_cluster(folder, plain=True, quantization=quantization) as plain:
        expected = record(plain, plain.one_by_one, REQUESTS)
    with running_cluster(folder, **layout(name), **FLAGS, **flags) as fast:
        alone = record(fast, fast.one_by_one, REQUESTS)
        assert_equals_plain(alone, expected)
        together = record(fast, fast.all_at_once, REQUESTS * 2)
        assert_equals_plain(together, (expected[0] * 2, expected[1]))
        assert fast.metric("vllm:num_preemptions_total")
        assert fast.metric("paceline:restarts_total") == 0
        fast.assert_clean()
    if not flags.get("adaptive_drafts", True):
        for reply in alone[0]:  # a shadow that misread the caches would seldom be right twice
            assert reply.usage.accepted_draft_tokens >= 20


@pytest.mark.parametrize("fault", ["shadow-saves-state", "shadow-overruns-ring"])
def test_the_comparison_notices_a_shadow_that_spoils_recurrent_state(hybrid, fault):
    with running_cluster(hybrid, faults=fault, adaptive_drafts=False, **FLAGS) as faulty:
        undrafted = [(prompt, options | {"max_drafts": 0}) for prompt, options in REQUESTS]
        expected, drafted = map(faulty.one_by_one, (undrafted, REQUESTS))
    assert list(map(essence, drafted)) != list(map(essence, expected))


def test_a_4_bit_target_refuses_it_and_auto_never_chooses_it(granite_copy):
    def plan(**flags):
        return plan_launches(str(granite_copy), Settings(device="cpu", **flags))

    assert plan()[1].drafter.kind == ""
    (granite_copy / "model.safetensors").unlink()  # so the refusal comes before any download
    with pytest.raises(StartupError, match=r"--speculate self .* are int4 already"):
        plan(speculate="self", quantization="int4")
    edit_json(granite_copy / "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(StartupError, match="are mxfp4 already"):
        plan(speculate="self")
