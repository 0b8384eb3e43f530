"""Measures a rank's peak memory, loading included."""

import subprocess
import sys
from argparse import Namespace

from benchmarks.loads import Loads
from benchmarks.rounds import print_header, print_row
from benchmarks.servers import memory_field, paceline
from paceline.worker.config.caches import CachePlan
from paceline.worker.config.stored.format import ROUNDINGS


def memory(options: Namespace, loads: Loads) -> None:
    probe = "import paceline.worker.rank; print(open('/proc/self/status').read())"
    bare = memory_field(subprocess.check_output([sys.executable, "-c", probe], text=True), "VmHWM")
    print_header("One rank, GB", "Peak", "Bare runtime", "KV", "Weights", "The rest over weights")
    for quantization in ("none", "int8"):
        with paceline(options.model, kv_cache_tokens=1024, quantization=quantization) as server:
            server.run(loads.prefill)
            peak = server.memory("VmHWM")
        weights = loads.config.rounded(ROUNDINGS[quantization]).weight_bytes()
        pool = 1024 * CachePlan(loads.config.caches).token_bytes
        sizes = [f"{each / 1e9:.2f}" for each in (peak, bare, pool, weights)]
        print_row(quantization, *sizes, f"{(peak - bare - pool) / weights:.2f}x")
