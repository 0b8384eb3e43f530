"""Proves the promise on the CPU, or on each kind of card."""

import time
from collections.abc import Iterable
from dataclasses import replace

import torch

from paceline.cluster.doctor.printing import heading, line
from paceline.cluster.doctor.published import QWEN3_30B, published_cases
from paceline.cluster.planning.gpus import describe_driver
from paceline.cluster.planning.hardware import choose_hardware, usable_gpus
from paceline.cluster.planning.settings import Settings
from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import Launch
from paceline.proto.system.errors import BrokenPromise, in_one_line
from paceline.worker.proof.case import Case, Effort, distinct
from paceline.worker.proof.trial import Trial
from paceline.worker.runtime.cuda import open_gpu
from paceline.worker.runtime.devices import open_cpu

# The reference holds its matrices in fp32 on the host, which bounds the head and the experts.
_CPU_EFFORT = Effort(
    rows=256, logit_rows=32, context=8192, max_drafts=15, most_outputs=16384, most_experts=16
)
_GPU_EFFORT = replace(_CPU_EFFORT, rows=4096, logit_rows=512, context=16384, most_experts=32)
_CPU_REPEATS, _GPU_REPEATS = 1, 20


def prove_promise(settings: Settings) -> None:
    gpus, failures = usable_gpus(settings), []
    for kind in dict.fromkeys(gpus):
        for half in False, True:  # a GPU's backend has one 16-bit type
            cases = published_cases(_GPU_EFFORT, half=half)
            failures += _try_cases(_open_gpu(gpus.index(kind), half), cases, _GPU_REPEATS)
    if not gpus:
        cases = [*published_cases(_CPU_EFFORT), *published_cases(_CPU_EFFORT, half=True)]
        failures = _try_cases(_open_cpu(settings), cases, _CPU_REPEATS)
    if failures:
        more = f" (and {len(failures) - 1} more)" if failures[1:] else ""
        raise BrokenPromise(f"this machine does not keep the promise: {failures[0]}{more}")


def _try_cases(backend: Backend, cases: Iterable[Case], repeats: int) -> list[str]:
    """Prints each outcome, and returns the failures."""
    heading(f"Kernels on {backend.describe()}")
    failures = []
    for case in distinct(cases):
        started = time.monotonic()
        try:
            trial = Trial(backend, case)
            error = trial.require_accuracy()
            trial.require_invariance(repeats)
        except BrokenPromise as broken:
            failures.append(str(broken))
            line(case.kernel, f"FAILED: {broken}")
        except Exception as crash:  # of a compiler or a device, which may raise anything
            line(case.kernel, f"FAILED: {in_one_line(crash)}")
            # It may have left the device unusable, so the cases after it would prove nothing.
            return [*failures, f"{case.name} could not run: {in_one_line(crash)}"]
        else:
            seconds = time.monotonic() - started
            line(case.kernel, f"{case.detail:<43} ok  error {error:.0e} {seconds:5.1f} s")
    return failures


def _open_cpu(settings: Settings) -> Backend:
    torch.set_num_threads(1)  # as in a rank: its idle threads would spin beside the kernels'
    launch = Launch()
    launch.rank.threads = settings.threads or choose_hardware(settings).usable_threads()
    return open_cpu(launch).backend


def _open_gpu(index: int, half: bool) -> Backend:
    launch = Launch()
    launch.limits.ranks, launch.model.half_weights, role = 1, half, launch.rank.gpu
    role.index, role.driver = index, describe_driver()
    role.memory_utilization, launch.rank.enforce_eager = 1, True
    return open_gpu(launch, QWEN3_30B).backend
