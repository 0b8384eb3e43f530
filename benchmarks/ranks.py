"""Times one rank against two, and against one rank that has two threads."""

from argparse import Namespace
from dataclasses import replace
from statistics import median

from benchmarks.limits import Probe, summarise
from benchmarks.loads import Loads
from benchmarks.prediction import predict
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import paceline
from paceline.cluster.client import Client


def ranks(options: Namespace, loads: Loads) -> None:
    model, probes = options.model, [Probe(1), Probe(2)]

    def sample() -> None:
        for probe in probes:
            probe.sample()

    with (
        paceline(model, threads=1) as one,
        paceline(model, threads=1, ranks=2) as two,
        paceline(model, threads=2) as threads,
    ):
        servers = {"one": one, "two": two}
        figures = {
            load.name: compare({**servers, "threads": threads}, load, options.rounds, sample)
            for load in (loads.decode, loads.batch)
        }
        steps = compare(
            servers, replace(loads.batch, figure="token_gap_ms_p50"), options.rounds, sample
        )
        held = []
        for server in (one, two):
            with Client(server.serving.grpc_address) as client:
                held.append(max(rank.weight_bytes for rank in client.server_info().ranks))
    print_header("One thread each", "One rank", "Two ranks", "Ratio", "Two threads' ratio")
    for name, each in figures.items():
        gains = (ratio(each[other], each["one"]) for other in ("two", "threads"))
        print_row(f"{name}, tokens a second", speed(each["one"]), speed(each["two"]), *gains)
    sizes = [f"{each / 1e9:.2f}" for each in held]
    print_row("most weights on a rank, GB", *sizes, f"{held[1] / held[0]:.0%}", "")
    machines = [summarise(probe.samples, median) for probe in probes]
    core, both = (each.bytes_per_second / 1e9 for each in machines)
    print(f"\nOne core reads {core:.0f} GB/s, and two together {both:.0f}.")
    predict(options, loads, machines, median(steps["one"]), median(steps["two"]))
