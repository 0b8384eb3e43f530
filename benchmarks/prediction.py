"""Checks the step model against two CPU ranks, and then applies it to many GPUs."""

import multiprocessing
import os
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch.distributed import FileStore  # type: ignore[attr-defined]

from benchmarks.balance import recorded_routing
from benchmarks.gpu_prediction import Predictor, compare_with_published, predict_gpus
from benchmarks.limits import Machine
from benchmarks.loads import GRANITE, Load, Loads
from benchmarks.relay import measure_relay
from benchmarks.rounds import print_header, print_row
from benchmarks.router_host import measure_router
from benchmarks.routing_model import RecordedRouting
from benchmarks.step_model import Batch, Cluster, Device, Fabric, Link
from paceline.cluster.planning.host import share_cores
from paceline.kernels.cpu.backend import CpuBackend
from paceline.worker.config.layout import ONE_RANK, Layout
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import SharedMemoryTransport

_EXCHANGED_BYTES = 4 << 10, 512 << 10
_CPU_VALUE_BYTES = 4


class MeasuredSteps(NamedTuple):
    load: Load
    milliseconds: dict[Layout, float]  # of ranks with one thread each, and of one such rank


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
    options: Namespace, loads: Loads, machines: list[Machine], gaps: list[MeasuredSteps]
) -> None:
    """`machines` are the limits of one core, and of two at once, which share a memory bus."""
    core, both = machines
    link, router = _measure_link(), measure_router()
    hosts = replace(measure_relay("gRPC").costs, router=router.token, router_step=router.step)
    routing = RecordedRouting(recorded_routing(options.model if loads.config.experts else GRANITE))
    print(
        f"\nAn exchange takes {link.latency * 1e6:.0f} µs, then {link.bytes_per_second / 1e9:.1f} "
        f"GB/s. A token takes {hosts.home * 1e6:.0f} µs on its home's host, "
        f"{hosts.router * 1e6:.1f} in the router and {hosts.frontend * 1e6:.0f} in a frontend. "
        f"The router also takes {hosts.router_step * 1e6:.0f} µs a step."
    )
    one = Cluster(ONE_RANK, Device(core, _CPU_VALUE_BYTES), Fabric(link, link, 2), hosts, routing)
    print_header("The step model on two CPU ranks, ms", "Predicted", "Measured", "Ratio")
    for load, measured in gaps:
        context = sum(map(len, load.prompts)) // len(load.prompts) + load.max_tokens // 2
        batch = Batch(load.streams, context)
        # The one-rank run says how much of a core's limits the kernels reach.
        share = one.step(loads.config, batch).seconds * 1000 / measured[ONE_RANK]
        achieved = Machine(
            share * both.bytes_per_second / 2, share * both.operations_per_second / 2
        )
        for layout, took in measured.items():
            if layout != ONE_RANK:
                pair = replace(one, layout=layout, device=Device(achieved, _CPU_VALUE_BYTES))
                foreseen = 1000 * pair.step(loads.config, batch).seconds
                figures = f"{foreseen:.1f}", f"{took:.1f}", f"{foreseen / took:.2f}x"
                print_row(f"{load.name}, `{layout.flags}`", *figures)
    compare_with_published(predictor := Predictor(hosts, routing))
    predict_gpus(predictor, options.plots)
