"""Every kernel compiles for real GPUs at published shapes, to code that should be right and fast.

Cards run the Triton that their torch brings, so older releases are installed into build/triton.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu_path, pytest.mark.timeout(3600)]
ROOT = Path(__file__).parents[2]
GRANITE, QWEN, HYBRID = "granite-3.1-1b-a400m", "qwen3-30b-a3b", "qwen3.5-35b-a3b"
# Each is a shape, its weights, a drafter and a layout.
MODELS = [
    f"{QWEN}:bfloat16:dflash:8",
    f"{QWEN}:int8::1",
    f"{QWEN}:fp8:draft:1",
    f"{HYBRID}:bfloat16:mtp:1",
    f"{GRANITE}:float16::1",
    f"{GRANITE}:int8::1",
    f"{GRANITE}:fp8::1",
    f"{GRANITE}:int4::1",
    f"{GRANITE}:nvfp4::1",
    f"{QWEN}:mxfp4:eagle3:1",
    f"{QWEN}:gptq:dspark:1",
    GPT_OSS := "gpt-oss-20b:published::1",
    GEMMA := "gemma-4-26b-a4b:bfloat16::1",
    DEEPSEEK := "deepseek-v3:published:mtp:8",
    FLASH := "glm-4.7-flash:bfloat16::1",
    "mimo-v2-flash:published::8",
    "glm-4.5-air:bfloat16:mtp:4",
    "minimax-m2.7:published::4",
    "hy3:bfloat16::8",
    "kimi-k2.5:published::8",
    f"{QWEN}:fp8::2x4",
    f"{HYBRID}:bfloat16:mtp:1x3",
    "gpt-oss-20b:published::1x8",
    "deepseek-v3:published:mtp:1x8",
]
# Triton 3.6 comes with torch 2.11, and 3.7.1 with 2.13.
TARGETS = [(release, card) for release in ("3.6.0", "3.7.1", "3.9.0") for card in (80, 90)]
# Between them, these have every width of weights, release and card.
USUAL = {
    ("3.6.0", 90): [MODELS[0], MODELS[1]],
    ("3.7.1", 90): [MODELS[3], MODELS[6]],
    ("3.9.0", 90): [MODELS[5], MODELS[7]],
    ("3.9.0", 80): [MODELS[4]],
}
# For the kernels and branches that those lack, one row is enough, and far quicker.
ONE_ROW = [
    ("3.6.0", 90, GPT_OSS),
    ("3.7.1", 90, "deepseek-v3:published:mtp:1x8"),
    ("3.7.1", 90, GEMMA),
    ("3.9.0", 86, FLASH),
]
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 163 << 10}
CHOSEN = dict.fromkeys(TARGETS, MODELS) if os.environ.get("EVERY_TARGET") else USUAL
MULTIPLIERS = {"_linear", "_grouped", "_attend"}
SAMPLERS = {"_peaks", "_argmax", "copy_masked", "edit", "_survey", "_decide", "logprobs"}


def ask_triton(question, card, models, release=None):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    if release:
        paths = str(ROOT / "build/triton" / release), os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", "tests.gpu.compiling", question, str(card), *models]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()
    return dict(zip(models, map(json.loads, lines), strict=True))


@pytest.fixture(scope="module")
def compiled():
    """One process for each target, in which the models share the kernels that they can."""
    for release in {release for release, _ in CHOSEN}:
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
        folder = ROOT / "build/triton" / release
        subprocess.check_call([*install, "--target", folder, f"triton=={release}"])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        whole = {
            (release, card): pool.submit(ask_triton, "describe", card, models, release)
            for (release, card), models in CHOSEN.items()
        }
        yield whole | {
            (release, card, model): pool.submit(ask_triton, "one_row", card, [model], release)
            for release, card, model in ONE_ROW
        }


@pytest.mark.parametrize(
    ("release", "card", "model"), [(*target, m) for target in CHOSEN for m in CHOSEN[target]]
)
def test_tensor_cores_and_no_spills(compiled, release, card, model):
    kernels = compiled[release, card].result()[model]
    assert {kernel["name"] for kernel in kernels} > MULTIPLIERS | SAMPLERS
    check_code(kernels, release, card, model)


@pytest.mark.parametrize(("release", "card", "model"), ONE_ROW)
def test_sinks_biases_gates_groups_wide_heads_and_latents(compiled, release, card, model):
    kernels = compiled[release, card, model].result()[model]
    assert {kernel["name"] for kernel in kernels} > MULTIPLIERS
    check_code(kernels, release, card, model)


def test_slices_add_floats_in_the_order_of_the_whole():
    """The interpreter cannot show this, as it deals no values to threads."""
    models = [f"{HYBRID}:bfloat16::{name}" for name in ("1", "1x16")]
    whole, sliced = (
        {(kernel["name"], order) for kernel in kernels for order in kernel["float_sums"]}
        for kernels in ask_triton("one_row", 90, models).values()
    )
    assert {name for name, _ in whole} == {"_attend", "_scan", "route"}
    assert sliced == whole


def check_code(kernels, release, card, model):
    assert any(kernel["widens"] for kernel in kernels) == ("16:" not in model)
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_BYTES[card], kernel
        if kernel["name"] == "_scan":  # all else is done before it, for every row at once
            assert kernel["special_functions"] == 0, kernel
        if kernel["name"] in {*MULTIPLIERS, "_linear_heads"}:
            # One kind of instruction for every tile, or a batch could change a row's bits.
            assert kernel["tensor_core"] == ["wgmma.mma_async" if card == 90 else "mma.sync"]
        if (
            kernel["name"] in MULTIPLIERS
        ):  # a head's inputs may be one tile, with nothing to overlap
            if kernel["widens"] and card == 90 and release != "3.9.0":
                # Their ptxas may overwrite the registers of a multiply that is still running.
                assert kernel["waits"] == [0], kernel
            else:
                assert kernel["pipelined"], kernel


def test_serving_compiles_nothing_that_warm_up_did_not():
    models = [
        *(
            f"{QWEN}:bfloat16:{drafter}"
            for drafter in ("dflash:8", "draft:1", "dspark:1", "eagle3:1")
        ),
        f"{HYBRID}:bfloat16:self:2",
        *(f"{HYBRID}:bfloat16:mtp:{ranks}" for ranks in (1, 8)),
        f"{HYBRID}:bfloat16:mtp:1x3",
        f"{QWEN}:bfloat16::2x4",
        f"{QWEN}:bfloat16::1x4ep",
        GEMMA,
        DEEPSEEK,
    ]
    for model, variants in ask_triton("late", 90, models).items():
        assert variants["warm"] > 30, model
        assert variants["late"] == [], model


def test_a_warm_up_that_missed_a_kernel_would_be_noticed():
    (variants,) = ask_triton("cold", 90, [f"{GRANITE}:bfloat16::1"]).values()
    assert any(name.startswith("_grouped") for name in variants["late"])
