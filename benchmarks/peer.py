"""Times Paceline beside llama.cpp and the machine's limits, in 16, 8 and 4 bits."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import plots
from benchmarks.limits import Probe, summarise
from benchmarks.loads import Loads
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import Server, llama_cpp, paceline
from paceline.kernels.interface.formats import BF16
from paceline.worker.config.stored.format import ROUNDINGS

_STREAMS = 1, 2, 4, 8, 16


def _weights(options: Namespace) -> list[tuple[str, str, Path | None]]:
    """Lists each format's label, its value of --quantization, and the peer's file."""
    files = {
        "none": options.gguf,
        "int8": options.gguf_q8,
        "int4": next(iter(options.gguf_q4), None),
    }
    return [(each.replace("none", "16-bit"), each, files[each]) for each in options.weights]


@contextmanager
def _servers(options: Namespace, rounding: str, gguf: Path | None) -> Iterator[dict[str, Server]]:
    with ExitStack() as stack:
        flags = {"threads": options.threads, "quantization": rounding}
        servers: dict[str, Server] = {
            "Paceline": stack.enter_context(paceline(options.model, **flags))
        }
        if gguf:
            peer = llama_cpp(options.llama_server, gguf, options.threads)
            servers["llama.cpp"] = stack.enter_context(peer)
        yield servers


def peer(options: Namespace, loads: Loads) -> None:
    for name, rounding, gguf in _weights(options):
        config = loads.config.rounded(ROUNDINGS[rounding])
        probe = Probe(options.threads, ROUNDINGS[rounding] or BF16)
        print_header(name, "Paceline", "llama.cpp", "Ratio", "Limit", "Share", "Of the best")
        with _servers(options, rounding, gguf) as servers:
            for load in (loads.decode, loads.batch, loads.prefill):
                first = len(probe.samples)
                figures = compare(servers, load, options.rounds, probe.sample)
                ours, theirs = figures["Paceline"], figures.get("llama.cpp")
                limits = [
                    summarise(probe.samples[first:], pick).tokens_per_second(config, load)
                    for pick in (median, max)
                ]
                beside = [speed(theirs), ratio(ours, theirs)] if theirs else ["not run"] * 2
                shares = [f"{median(ours) / limit:.0%}" for limit in limits]
                print_row(load.name, speed(ours), *beside, f"{limits[0]:.1f}", *shares)
        usual, best = (summarise(probe.samples, pick) for pick in (median, max))
        print(
            f"\n{options.threads} threads read {usual.bytes_per_second / 1e9:.0f} GB/s (at best "
            f"{best.bytes_per_second / 1e9:.0f}), and do {usual.operations_per_second / 1e9:.0f} "
            f"billion operations a second ({best.operations_per_second / 1e9:.0f})."
        )


def streams(options: Namespace, loads: Loads) -> None:
    """Measures throughput over the whole wall time, prompts included."""
    groups = []
    print_header("Streams", *map(str, _STREAMS))
    for name, rounding, gguf in _weights(options):
        config = loads.config.rounded(ROUNDINGS[rounding])
        probe = Probe(options.threads, ROUNDINGS[rounding] or BF16)
        curves: dict[str, list[float]] = {}
        with _servers(options, rounding, gguf) as servers:
            for count in _STREAMS:
                load = replace(loads.batch, prompts=loads.chat[:count], streams=count)
                probe.samples.clear()
                for server, figures in compare(servers, load, options.rounds, probe.sample).items():
                    curves.setdefault(f"{server}, {name}", []).append(median(figures))
                limit = summarise(probe.samples, median).tokens_per_second(config, load)
                curves.setdefault(f"limit, {name}", []).append(limit)
        groups.append(curves)
        for curve, values in curves.items():
            print_row(curve, *(f"{value:.0f}" for value in values))
    plots.lines(options.plots / "streams.svg", "Throughput", "streams", _STREAMS, groups)
