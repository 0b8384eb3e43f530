"""Every kernel compiles for real GPUs at published shapes, to code that should be fast."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu_path, pytest.mark.timeout(1200)]
ROOT = Path(__file__).parents[2]
SHAPES = sorted((ROOT / "benchmarks/shapes").glob("*-a[0-9]*"))  # the MoEs
CAPABILITIES = 80, 90
MODELS = [
    *(f"{shape.name}:bfloat16" for shape in SHAPES),
    *(f"{SHAPES[0].name}:{kind}" for kind in ("float16", "int8", "fp8")),
]
MULTIPLIERS = {"_linear", "_grouped", "_attend"}
PICKS = {"argmax", "copy_masked", "edit", "sample", "logprobs"}


@pytest.fixture(scope="module")
def compiled():
    """One process for each kind of card, in which the models share the kernels that they can."""

    def compile_for(capability):
        models = (SHAPES[0].with_name(model) for model in MODELS)
        command = [sys.executable, "-m", "tests.gpu.compiling", str(capability), *models]
        environment = {**os.environ, "TRITON_INTERPRET": "0"}
        lines = subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()
        return dict(zip(MODELS, map(json.loads, lines), strict=True))

    with ThreadPoolExecutor() as pool:
        yield {capability: pool.submit(compile_for, capability) for capability in CAPABILITIES}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_tensor_cores_and_no_spills(compiled, capability, model):
    kernels = compiled[capability].result()[model]
    assert {kernel["name"] for kernel in kernels} > MULTIPLIERS | PICKS
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= 163 << 10, kernel
        if kernel["name"] in MULTIPLIERS:
            # One kind of instruction for every tile, or a batch could change a row's bits.
            assert kernel["tensor_core"] == ["wgmma.mma_async" if capability == 90 else "mma.sync"]
            assert kernel["pipelined"], kernel
