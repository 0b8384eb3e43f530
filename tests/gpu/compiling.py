"""Compiles, with no GPU, every kernel that warm-up launches: a JSON line for each model.

python -m tests.gpu.compiling CAPABILITY SHAPE:TYPE...

TYPE is float16, bfloat16, int8 or fp8.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from paceline.kernels.interface.formats import INT8
from paceline.proto.control_pb2 import Limits
from paceline.worker.runtime.devices import Device
from paceline.worker.spec.families.registry import read_config
from paceline.worker.spec.quantization import BlockFp8, WeightPlan
from paceline.worker.step import warm_up
from tests.gpu.recording import intercepted, model_without_values
from tests.support.substitution import substitute

EIGHT_BITS = {
    "int8": WeightPlan(rounding=INT8),
    "fp8": WeightPlan(BlockFp8(quant_method="fp8", weight_block_size=(128, 128))),
}
LIMITS = Limits(max_num_seqs=256, max_drafts=15, max_num_batched_tokens=4096, max_model_len=4096)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = subprocess.check_output(command, text=True)
    ptx = kernel.asm["ptx"]
    # A kernel's stack holds its spills, and the arrays that it declares (sine has one).
    declared = sum(map(int, re.findall(r"\.local .*\[(\d+)\]", ptx)))
    return {
        "name": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": max(int(re.search(r"STACK:(\d+)", usage)[1]) - (declared + 7) // 8 * 8, 0),
        "shared": kernel.metadata.shared,
        "tensor_core": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async)", ptx))),
        "waits": sorted(set(re.findall(r"wgmma\.wait_group\S* (\d+)", ptx))),
        "pipelined": "cp.async" in ptx,
    }


def compile_model(target, shape, dtype):
    config = read_config(Path(shape))
    config = replace(config, layers=config.layers[:4])
    if dtype in EIGHT_BITS:
        config, dtype = replace(config, weights=EIGHT_BITS[dtype]), "bfloat16"
    model = model_without_values(config, getattr(torch, dtype), capability=target.arch)
    kernels = {}

    def compile_only(function, grid, arguments, options):
        kernel = function.warmup(*arguments, grid=grid, **options)
        kernels[kernel.hash] = kernel

    with intercepted(compile_only):
        device = Device(model.backend, "", lambda step: step(), lambda run, _: run() or 1 << 30)
        warm_up.make_executor(model, device, LIMITS)
    return kernels.values()


def main(capability, *models):
    target = GPUTarget("cuda", int(capability), 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    substitute(warm_up, "_least_of_all_ranks", lambda model, value: value)
    for model in models:
        kernels = compile_model(target, *model.rsplit(":", 1))
        print(json.dumps(list(map(describe, kernels))))


if __name__ == "__main__":
    main(*sys.argv[1:])
