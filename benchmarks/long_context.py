"""A long prompt: its speed and memory, what it does to other streams, and its repeat."""

import asyncio
import time
from argparse import Namespace
from itertools import pairwise
from statistics import median

import numpy as np

from benchmarks.loads import PREFILL_TOKENS, REPLY_TOKENS, Load, Loads
from benchmarks.rounds import print_header, print_row
from benchmarks.servers import Paceline, llama_cpp, paceline
from paceline.cluster.client import AsyncClient
from paceline.worker.spec.caches import CachePlan

_LONG, _PREFIX = 10 * PREFILL_TOKENS, 2000
_USUAL_TOKENS = 400


def _speed_and_memory(options: Namespace, loads: Loads) -> None:
    load = Load("", [loads.text(_LONG)], 1, REPLY_TOKENS, "")
    with paceline(options.model, threads=options.threads) as server:
        server.run(loads.prefill)
        before = server.memory("VmRSS")
        runs = {"Paceline": server.run(load)}
        grown = server.memory("VmRSS") - before
    for flash in ("on", "off") if options.gguf else ():
        flags = "-np", "1", "-c", "8192", "-fa", flash
        with llama_cpp(options.llama_server, options.gguf, options.threads, *flags) as peer:
            runs[f"llama.cpp, flash attention {flash}"] = peer.run(load)
    print_header(f"{_LONG} tokens, tokens a second", "Prefill", "Decode after it")
    for name, run in runs.items():
        print_row(
            name, f"{run.prefill_tokens_per_second:.1f}", f"{run.decode_tokens_per_second:.1f}"
        )
    kv = (_LONG + REPLY_TOKENS - PREFILL_TOKENS) * CachePlan(loads.config.caches).token_bytes
    print(f"\nThe rank grew by {grown / 1e6:.0f} MB, for {kv / 1e6:.0f} MB of new KV.")


async def gaps_beside(
    server: Paceline, prompt: list[int], long_prompt: list[int], usual_tokens: int
) -> tuple[list[float], list[float], float]:
    """A stream's gaps before and while the long prompt is read, and the seconds that took."""
    async with AsyncClient(server.serving.grpc_address) as client:
        times, reading, started = [], None, 0.0
        async for _ in client.stream(prompt, ignore_eos=True, seed=0):
            times.append(time.perf_counter())
            if len(times) == usual_tokens:
                reading = asyncio.create_task(client.generate(long_prompt, max_tokens=1))
                started = times[-1]
            if reading and reading.done():
                reading.result()
                break
        else:
            raise RuntimeError("the stream ended before the long prompt was read")
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return gaps[: usual_tokens - 1], gaps[usual_tokens - 1 :], times[-1] - started


def pacing(options: Namespace, loads: Loads) -> None:
    def report(name: str, gaps: list[float], usual: list[float], seconds: str) -> None:
        cells = (f"{np.percentile(gaps, rank) / median(usual):.1f}x" for rank in (50, 99, 100))
        print_row(name, *cells, seconds)

    print_header("Gap, over the usual", "Median", "99th percentile", "Longest", "Prompt, seconds")
    for name, pace in (("default", True), ("--no-pace-prefill", False)):
        with paceline(options.model, threads=options.threads, pace_prefill=pace) as server:
            prompts = loads.chat[0], loads.text(_LONG)
            usual, beside, seconds = asyncio.run(gaps_beside(server, *prompts, _USUAL_TOKENS))
        if pace:
            report("no long prompt", usual, usual, "")
        report(name, beside, usual, f"{seconds:.0f}")


def _prefix(options: Namespace, loads: Loads) -> None:
    with paceline(options.model, threads=options.threads, prefix_cache=True) as server:
        first, again = (
            server.run(Load("", [loads.text(_PREFIX) + chat], 1, 1, "")).first_token_ms_p50
            for chat in loads.chat[:2]
        )
    print_header("First token, seconds", "New", "Repeated", "Ratio")
    cells = f"{first / 1000:.2f}", f"{again / 1000:.2f}", f"{first / again:.0f}x"
    print_row(f"a prefix of {_PREFIX} tokens, then a question", *cells)


def long_context(options: Namespace, loads: Loads) -> None:
    _speed_and_memory(options, loads)
    _prefix(options, loads)
