"""Measures memory and speed at gpt-oss-20b's published shape, with random MXFP4 weights."""

import random
import time
from argparse import Namespace
from statistics import median

from benchmarks.limits import Probe, summarise
from benchmarks.loads import PREFILL_TOKENS, REPLY_TOKENS, SHAPES, Load, Loads
from benchmarks.rounds import compare, print_header, print_row, speed
from benchmarks.servers import memory_field, paceline
from paceline.worker.config.families.registry import read_config

_COLUMNS = "Paceline", "Limit", "Share", "Of the best", "GB/s read"
_SHAPE, _PROMPT_TOKENS = SHAPES / "gpt-oss-20b", 32


def real_size(options: Namespace, loads: Loads) -> None:
    spec, rng = read_config(_SHAPE), random.Random(0)
    *short, long = (rng.choices(range(256), k=k) for k in (*[_PROMPT_TOKENS] * 3, PREFILL_TOKENS))
    probe, started = Probe(options.threads, spec.weights.of_layers), time.perf_counter()
    with paceline(str(_SHAPE), load_format="dummy", threads=options.threads) as server:
        seconds = time.perf_counter() - started
        print_header(f"{_SHAPE.name}, tokens a second", *_COLUMNS)
        for load in (
            Load("decode", short, 1, REPLY_TOKENS, loads.decode.figure),
            Load("prefill", [long], 1, 1, loads.prefill.figure),
        ):
            probe.samples.clear()
            (ours,) = compare({"": server}, load, options.rounds, probe.sample).values()
            machines = [summarise(probe.samples, pick) for pick in (median, max)]
            limits = [machine.tokens_per_second(spec, load) for machine in machines]
            shares = [f"{median(ours) / limit:.0%}" for limit in limits]
            read = ", at best ".join(f"{each.bytes_per_second / 1e9:.0f}" for each in machines)
            print_row(load.name, speed(ours), f"{limits[0]:.1f}", *shares, read)
        peak = sum(memory_field(status, "VmHWM") for status in server.statuses())
    print(
        f"\nIt started in {seconds:.0f} s. The router's and the rank's peaks sum to "
        f"{peak / 1e9:.2f} GB, for {spec.weight_bytes() / 1e9:.2f} GB of weights."
    )
