"""Times two ranks of one thread, in each layout, against one rank that has two threads."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from benchmarks.limits import Probe, summarise
from benchmarks.loads import Loads
from benchmarks.prediction import MeasuredSteps, predict
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import Paceline, paceline
from paceline.cluster.client import Client
from paceline.worker.config.layout import ONE_RANK, Layout

_THREADS = "two threads"
_LAYOUTS = {
    "one thread": ONE_RANK,
    **{
        f"`{each.flags}`": each
        for each in (Layout(2, 2, slices_experts=True), Layout(2, 2), Layout(2))
    },
}


def ranks(options: Namespace, loads: Loads) -> None:
    probes = [Probe(1), Probe(2)]

    def sample() -> None:
        for probe in probes:
            probe.sample()

    with ExitStack() as stack:
        servers = {_THREADS: stack.enter_context(paceline(options.model, threads=2))}
        for name, layout in _LAYOUTS.items():
            server = paceline(
                options.model,
                threads=1,
                tensor_parallel_size=layout.home_ranks,
                data_parallel_size=layout.homes,
                enable_expert_parallel=not layout.slices_experts,
            )
            servers[name] = stack.enter_context(server)
        figures = {
            load.name: compare(servers, load, options.rounds)
            for load in (loads.decode, loads.batch, loads.prefill)
        }
        one_thread_each = {name: servers[name] for name in _LAYOUTS}
        gaps = compare(
            one_thread_each, replace(loads.batch, figure="token_gap_ms_p50"), options.rounds, sample
        )
        held = list(map(_most_weights, servers.values()))

    print_header("Tokens a second, and over two threads'", *servers)
    for name, each in figures.items():
        others = (
            f"{speed(each[other])}, {ratio(each[other], each[_THREADS])}" for other in _LAYOUTS
        )
        print_row(name, speed(each[_THREADS]), *others)
    print_row("most weights on a rank, GB", *(f"{each / 1e9:.2f}" for each in held))
    machines = [summarise(probe.samples, median) for probe in probes]
    core, both = (each.bytes_per_second / 1e9 for each in machines)
    print(f"\nOne core reads {core:.0f} GB/s, and two together {both:.0f}.")
    lone = figures[loads.decode.name]
    steps = [
        MeasuredSteps(
            loads.decode, {each: 1000 / median(lone[name]) for name, each in _LAYOUTS.items()}
        ),
        MeasuredSteps(loads.batch, {each: median(gaps[name]) for name, each in _LAYOUTS.items()}),
    ]
    predict(options, loads, machines, steps)


def _most_weights(server: Paceline) -> int:
    with Client(server.serving.grpc_address) as client:
        return max(rank.weight_bytes for rank in client.server_info().ranks)
