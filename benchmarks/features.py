"""Measures what speculation gains, and what sampling, grammars and waits for the router cost."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from benchmarks import plots
from benchmarks.loads import Loads
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import Server, llama_cpp, paceline
from paceline.cluster.client import Options

_PEER_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15"
_LABELS = {
    "off": "Paceline, off",
    "auto": "Paceline, default",
    "peer off": "llama.cpp",
    "peer on": "llama.cpp, n-grams",
}
_POINT = {"point": {"type": "string"}, "weight": {"type": "integer"}}
# It asks for so many items that no reply ends before its limit.
_SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {"properties": _POINT, "required": list(_POINT), "type": "object"},
}


def speculation(options: Namespace, loads: Loads) -> None:
    with ExitStack() as stack:
        ours: dict[str, Server] = {
            name: stack.enter_context(
                paceline(options.model, threads=options.threads, speculate=name)
            )
            for name in ("off", "auto")
        }
        peers: dict[str, Server] = {
            name: stack.enter_context(
                llama_cpp(options.llama_server, options.gguf, options.threads, *flags.split())
            )
            for name, flags in (("peer off", ""), ("peer on", _PEER_NGRAMS))
            if options.llama_server
        }
        print_header("Tokens a second", "Off", "Default", "Gain", "llama.cpp", "N-grams", "Gain")
        speeds: dict[str, list[float]] = {}
        for load in loads.speculation:
            servers = ours | peers if load.streams == 1 else ours
            figures, cells = compare(servers, load, options.rounds), []
            for off, on in (("off", "auto"), ("peer off", "peer on")):
                if off in figures:
                    cells += [speed(figures[off]), speed(figures[on])]
                    cells.append(ratio(figures[on], figures[off]))
            print_row(load.name, *cells, *["not run"] * (6 - len(cells)))
            for name, values in figures.items():
                speeds.setdefault(_LABELS[name], []).append(median(values))
    names = [load.name.replace(", ", "\n") for load in loads.speculation]
    plots.bars(options.plots / "speculation.svg", "Speculation", "tokens a second", names, speeds)


def sampling(options: Namespace, loads: Loads) -> None:
    kinds = {
        "greedy": Options(),
        "top-p 0.9": Options(temperature=1, top_p=0.9, seed=0),
        "JSON schema": Options(json_schema=_SCHEMA),
    }
    with ExitStack() as stack:
        servers = {
            name: replace(
                stack.enter_context(paceline(options.model, threads=options.threads)), options=kind
            )
            for name, kind in kinds.items()
        }
        figures = compare(servers, loads.batch, options.rounds)
        print_header("16 streams", "Tokens a second", "Against greedy", "Time in picks")
        for name, server in servers.items():
            against = ratio(figures[name], figures["greedy"])
            print_row(name, speed(figures[name]), against, f"{server.phase_share('pick'):.2%}")


def lane(options: Namespace, loads: Loads) -> None:
    print_header("Rank 0 waits for the router", "With run-ahead", "Without")
    for load in (loads.decode, loads.batch):
        shares = []
        for run_ahead in (True, False):
            with paceline(options.model, threads=options.threads, run_ahead=run_ahead) as server:
                server.run(load)
                shares.append(f"{server.phase_share('wait'):.2%}")
        print_row(load.name, *shares)
