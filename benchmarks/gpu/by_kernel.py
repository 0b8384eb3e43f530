"""Profiles a step kernel by kernel, on one rank in this process."""

import json
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.trial import Trial
from benchmarks.loads import Load
from benchmarks.rounds import print_header, print_row
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.proto.wire_pb2 import BlockChange, Span, VerifyCommand
from paceline.worker.parallel.dispatch import Alone
from paceline.worker.runtime.cuda import open_gpu
from paceline.worker.runtime.devices import open_cpu
from paceline.worker.runtime.executor import Executor
from paceline.worker.step.loading import load_model
from paceline.worker.step.warm_up import make_executor

_STEPS = 3
_SHOWN = 16


def time_by_kernel(trial: Trial) -> None:
    launch = plan_launches(str(trial.shape), Settings(**trial.flags))[1]
    device = open_gpu(launch, trial.spec) if trial.on_gpu else open_cpu(launch)
    model, drafter, *_ = load_model(launch, trial.spec, device.backend, Alone())
    executor = make_executor(model, device, launch.limits, drafter)
    for load in trial.one_stream, trial.ten_streams:
        _report(trial, load.name, executor, _decode_step(executor, load))
    _report(trial, trial.prefill.name, executor, _prefill_step(trial.prefill.prompts[0], 0))


def _prefill_step(prompt: list[int], slot: int) -> VerifyCommand:
    blocks = len(prompt) // BLOCK_ROWS + 1
    span = Span(slot=slot, width=len(prompt), tokens=prompt, prefill=True, output_rows=1)
    table = BlockChange(slot=slot, ids=range(slot * blocks, (slot + 1) * blocks))
    return VerifyCommand(spans=[span], blocks=[table])


def _decode_step(executor: Executor, load: Load) -> VerifyCommand:
    """Reads the prompts first, as rows that attend to rubbish would all choose the same experts."""
    step = VerifyCommand(bucket=executor.graphs.bucket_for(load.streams) if executor.graphs else 0)
    for slot, prompt in enumerate(load.prompts):
        executor.forward(_prefill_step(prompt, slot))
        step.spans.add(slot=slot, position=len(prompt), width=1, tokens=prompt[:1], output_rows=1)
    return step


def _report(trial: Trial, name: str, executor: Executor, step: VerifyCommand) -> None:
    """Nothing is committed, so the same step can run again."""
    seconds = trial.best_seconds(lambda: executor.forward(step), _STEPS)
    activity = ProfilerActivity.CUDA if trial.on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        for _ in range(_STEPS):
            executor.forward(step)
        trial.synchronize()
    times = _microseconds(profiler, "kernel" if trial.on_gpu else "cpu_op")
    longest = sorted(times.items(), key=lambda pair: -sum(pair[1]))
    every = [each for launches in times.values() for each in launches]
    print_header(f"By kernel and grid: {name}", "Launches", "Each, µs", "All, ms")
    for kernel, launches in *longest[:_SHOWN], ("all kernels", every):
        total, count = sum(launches), len(launches)
        print_row(
            kernel, f"{count / _STEPS:g}", f"{total / count:.1f}", f"{total / _STEPS / 1e3:.2f}"
        )
    print_row("the forward pass, with no profiler", "", "", f"{1000 * seconds:.2f}")


def _microseconds(profiler: profile, category: str) -> dict[str, list[float]]:
    """Returns each launch's time. Only the trace has grids, which tell one matmul from another."""
    with TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    times = defaultdict(list)
    for event in events:
        if event.get("cat") == category:
            grid = "x".join(map(str, event["args"].get("grid", ())))
            times[f"{event['name'][:48]} {grid}".strip()].append(event["dur"])
    if not times:
        raise RuntimeError("the profiler saw no kernel; on a GPU it needs CUPTI")
    return times
