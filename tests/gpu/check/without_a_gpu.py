"""`make gpu-check`: as much of the GPU path as this machine allows, and a list of the rest.

Any arguments go to pytest.
"""

import os
import subprocess
import sys

import torch

NEEDS_A_GPU = [
    "the kernels on real tensor cores, and their bitwise invariance there",
    "CUDA graphs against eager steps, and their capture with an NCCL group",
    "pinned transfers, and sizing the KV pool from a card's free memory",
    "two CUDA ranks against one",
    "the benchmark beside transformers and the card's limits",
]


def run(*arguments):
    return subprocess.call([sys.executable, "-m", *arguments])


def main():
    gpus = torch.cuda.device_count()
    tests = ["pytest", "-q", "-m", "gpu_path", "tests/gpu", *sys.argv[1:]]
    if gpus:
        # Compiling for other cards needs no GPU, and would take much of the time.
        status = run(*tests, "--ignore", "tests/gpu/test_compile.py") or run("benchmarks.gpu")
        skipped = ["compiling for other cards", *["NCCL between two GPUs"] * (gpus == 1)]
    else:
        os.environ["TRITON_INTERPRET"] = "1"  # before anything, transformers too, imports Triton
        status, skipped = run(*tests), NEEDS_A_GPU
    print(f"\nNot run on this machine, which has {gpus} GPU(s):", *skipped, sep="\n- ")
    return status


if __name__ == "__main__":
    sys.exit(main())
