"""Measures the hosts' work for each token, on a model so small that it hides little of it."""

import json
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.loads import SHAPES, Load, Loads
from benchmarks.rounds import print_header, print_row
from benchmarks.servers import OpenAi, Server, paceline
from benchmarks.step_model import HostCosts

_TINY = {
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
}
_STREAMS = 64
# A lone frontend would share the router's process, and their times could not be told apart.
_FLAGS = {"api_server_count": 2, "threads": 1, "load_format": "dummy", "kv_cache_tokens": 1 << 17}


@dataclass(frozen=True)
class Relay:
    relayed: float  # tokens a second
    most: float  # that the rank could make if it never waited
    costs: HostCosts


@contextmanager
def _core_to_itself(rank: psutil.Process, others: list[psutil.Process]) -> Iterator[None]:
    """Keeps the others off the rank's core, or its steps would include their time."""

    def pin(process: psutil.Process, cores: list[int]) -> None:
        for thread in process.threads():
            os.sched_setaffinity(thread.id, cores)

    own, *rest = everything = sorted(os.sched_getaffinity(0))
    pin(rank, [own])
    for process in others:
        pin(process, rest)
    try:
        yield
    finally:
        pin(psutil.Process(), everything)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (each.cpu_times() for each in processes))


def measure_relay(api: str) -> Relay:
    config = json.loads((SHAPES / "granite-3.1-1b-a400m/config.json").read_text()) | _TINY
    prompts = [[token] for token in range(_STREAMS)]
    load = Load("", prompts, _STREAMS, 500, "output_tokens_per_second")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        with paceline(folder, **_FLAGS) as ours:
            core, rank = (psutil.Process(each.process.pid) for each in ours.supervisor.children)
            frontends = [psutil.Process(each.process.pid) for each in ours.supervisor.frontends]
            core_before, frontends_before = _cpu_seconds([core]), _cpu_seconds(frontends)
            client: Server = ours if api == "gRPC" else OpenAi(ours.serving.http_address)
            with _core_to_itself(rank, [core, *frontends, psutil.Process()]):
                summary = client.run(load)
            phases, tokens = ours.phase_seconds(), summary.output_tokens
            costs = HostCosts(
                home=(phases["draft"] + phases["pick"]) / tokens,
                router=(_cpu_seconds([core]) - core_before) / tokens,
                frontend=(_cpu_seconds(frontends) - frontends_before) / tokens,
            )
            relayed = summary.output_tokens_per_second
            return Relay(relayed, relayed / (1 - ours.phase_share("wait")), costs)


def router(options: Namespace, loads: Loads) -> None:
    speeds = "Relayed, tokens a second", "The rank can make"
    print_header(f"{_STREAMS} streams", *speeds, "Router, µs a token", "Frontend, µs a token")
    for api in ("gRPC", "HTTP"):
        relay = measure_relay(api)
        costs = (f"{each * 1e6:.1f}" for each in (relay.costs.router, relay.costs.frontend))
        print_row(api, f"{relay.relayed:.0f}", f"{relay.most:.0f}", *costs)
