"""Checks the step model against two CPU ranks, and then applies it to many GPUs."""

import multiprocessing
import os
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from torch.distributed import FileStore  # type: ignore[attr-defined]

from benchmarks import plots
from benchmarks.limits import Machine
from benchmarks.loads import REPLY_TOKENS, SHAPES, Loads
from benchmarks.relay import measure_relay
from benchmarks.rounds import print_header, print_row
from benchmarks.step_model import Cluster, HostCosts, Link
from paceline.cluster.planning.host import share_cores
from paceline.kernels.cpu.backend import CpuBackend
from paceline.worker.config.families.registry import read_config
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import SharedMemoryTransport

# These assume 70% of an H100 SXM's published memory and bf16 speeds, and of NVLink within a node
# or 400 Gb/s beyond it. The latencies are guesses.
_H100 = Machine(0.7 * 3.35e12, 0.7 * 989e12)
_NVLINK, _NETWORK = Link(15e-6, 0.7 * 450e9), Link(40e-6, 0.7 * 50e9)
_GPUS, _GPUS_IN_A_NODE, _FRONTENDS = (2, 8, 16, 32), 8, 4
_SEQUENCES, _CONTEXT = 32, 1024  # on each GPU, and of each sequence
_EXCHANGED_BYTES = 4 << 10, 512 << 10


def _time_exchanges(rank: int, folder: str) -> list[float]:
    os.sched_setaffinity(0, share_cores(2, 1)[rank])
    store, path = FileStore(f"{folder}/store", 2), Path(folder, "memory")
    transport = SharedMemoryTransport.join(CpuBackend(1), Placement(rank, 2), store, path)
    medians = []
    for size in _EXCHANGED_BYTES:
        rows, times = torch.zeros(2, size // 8, dtype=torch.int64), []
        for _ in range(300):
            started = time.perf_counter()
            transport.exchange(rows, [1, 1], [1, 1])
            times.append(time.perf_counter() - started)
        medians.append(median(times))
    return medians


def _measure_link() -> Link:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        (short, long), _ = pool.starmap(_time_exchanges, [(r, folder) for r in (0, 1)])
    return Link(short, (_EXCHANGED_BYTES[1] - _EXCHANGED_BYTES[0]) / (long - short))


def predict(
    options: Namespace, loads: Loads, machines: list[Machine], one_ms: float, two_ms: float
) -> None:
    """`machines` are the limits of one core, and of two at once, which share a memory bus."""
    core, both = machines
    hosts, link, streams = measure_relay("gRPC").costs, _measure_link(), loads.batch.streams
    cpu = Cluster(1, core, link, 4, hosts)
    context = sum(map(len, loads.chat)) // streams + REPLY_TOKENS // 2
    # The one-rank run says how much of a core's limits the kernels reach.
    share = cpu.step(loads.config, streams, context).seconds * 1000 / one_ms
    achieved = Machine(share * both.bytes_per_second / 2, share * both.operations_per_second / 2)
    pair = replace(cpu, ranks=2, device=achieved)
    predicted_ms = 1000 * pair.step(loads.config, streams, context).seconds
    print(
        f"\nAn exchange takes {link.latency * 1e6:.0f} µs, then {link.bytes_per_second / 1e9:.1f} "
        f"GB/s. A token takes {hosts.home * 1e6:.0f} µs on its home's host, "
        f"{hosts.router * 1e6:.1f} in the router and {hosts.frontend * 1e6:.0f} in a frontend. "
        f"From one rank's step of {one_ms:.0f} ms, the model predicts {predicted_ms:.0f} ms for "
        f"two; it took {two_ms:.0f}."
    )
    predict_gpus(hosts, options.plots)


def predict_gpus(hosts: HostCosts, plot_folder: Path) -> None:
    config, steps = read_config(SHAPES / "qwen3-30b-a3b"), {}
    for count in _GPUS:
        link = _NVLINK if count <= _GPUS_IN_A_NODE else _NETWORK
        cluster, sequences = Cluster(count, _H100, link, 2, hosts, _FRONTENDS), count * _SEQUENCES
        steps[sequences] = cluster.step(config, sequences, _CONTEXT)
    print_header("Predicted, ms a step", *(f"{count} GPUs" for count in _GPUS))
    columns = [
        step.on_ranks | {f"{name}, meanwhile": each for name, each in step.meanwhile.items()}
        for step in steps.values()
    ]
    for part in columns[0]:
        print_row(part, *(f"{column[part] * 1000:.1f}" for column in columns))
    speeds = [sequences / step.seconds for sequences, step in steps.items()]
    print_row("tokens a second", *(f"{each:,.0f}" for each in speeds))
    title = "Qwen3-30B-A3B on H100s: a prediction"
    plots.lines(plot_folder / "ranks.svg", title, "ranks", _GPUS, [{"predicted": speeds}])
