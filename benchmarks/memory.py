"""Measures all the memory that a rank takes, while it loads and while it serves."""

from argparse import Namespace
from pathlib import Path

import psutil

from benchmarks.loads import Loads
from benchmarks.rounds import print_header, print_row
from benchmarks.servers import memory_field, paceline
from paceline.cluster.client import Client


def memory(options: Namespace, loads: Loads) -> None:
    """Its keeper does the loading. Serving counts what either holds, and what they share once."""
    print_header("One rank, GB", "Weights", "Peak while loading", "Serving", "Over the checkpoint")
    for quantization in options.weights:
        with paceline(options.model, kv_cache_tokens=1024, quantization=quantization) as server:
            server.run(loads.prefill)
            with Client(server.serving.grpc_address) as client:
                weights = client.server_info().ranks[0].weight_bytes
            keeper = psutil.Process(
                psutil.Process(server.supervisor.children[1].process.pid).ppid()
            )
            loading = memory_field(Path(f"/proc/{keeper.pid}/status").read_text(), "VmHWM")
            serving = server.memory("VmHWM") + keeper.memory_full_info().uss
        sizes = [f"{each / 1e9:.2f}" for each in (weights, loading, serving)]
        print_row(
            quantization, *sizes, f"{max(loading, serving) / loads.config.weight_bytes():.2f}x"
        )
