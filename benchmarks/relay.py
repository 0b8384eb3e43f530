"""The hosts' work for each token, on a model so small that it is as large a share as it can be."""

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

_TINY = {
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
}


@dataclass(frozen=True)
class Relay:
    relayed: float  # tokens a second
    most: float  # that rank 0 could make
    router_seconds: float  # for each token
    rank_zero_seconds: float  # for each token, outside the forward pass


@contextmanager
def _core_to_itself(rank: psutil.Process, others: list[psutil.Process]) -> Iterator[None]:
    """Or the rank's steps would include the time that the router and the client take from it."""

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


def measure_relay(api: str) -> Relay:
    config = json.loads((SHAPES / "granite-3.1-1b-a400m/config.json").read_text()) | _TINY
    prompts = [[token] for token in range(64)]
    load = Load("", prompts, len(prompts), 500, "output_tokens_per_second")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        with paceline(folder, threads=1, load_format="dummy", kv_cache_tokens=1 << 17) as ours:
            process, rank = (psutil.Process(c.process.pid) for c in ours.supervisor.children)
            before = sum(process.cpu_times()[:2])
            client: Server = ours if api == "gRPC" else OpenAi(ours.serving.http_address)
            with _core_to_itself(rank, [process, psutil.Process()]):
                summary = client.run(load)
            phases, relayed = ours.phase_seconds(), summary.output_tokens_per_second
            return Relay(
                relayed,
                relayed / (1 - ours.phase_share("wait")),
                (sum(process.cpu_times()[:2]) - before) / summary.output_tokens,
                (phases["draft"] + phases["pick"]) / summary.output_tokens,
            )


def router(options: Namespace, loads: Loads) -> None:
    print_header("64 streams", "Relayed, tokens a second", "Rank 0 can make", "Router, µs a token")
    for api in ("gRPC", "HTTP"):
        relay = measure_relay(api)
        figures = relay.relayed, relay.most, relay.router_seconds * 1e6
        print_row(api, *(f"{figure:.0f}" for figure in figures))
