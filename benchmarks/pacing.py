"""Measures what a long prompt does to streams and newcomers, and what sparing them costs it."""

import asyncio
import random
import time
from argparse import Namespace
from collections import defaultdict
from itertools import pairwise
from statistics import median

import numpy as np

from benchmarks.loads import Loads
from benchmarks.rounds import print_header, print_row, ratio
from benchmarks.servers import Paceline, paceline
from paceline.cluster.client import AsyncClient

_LONG, _SHORT, _USUAL_TOKENS = 4000, 30, 60


async def gaps_beside(
    server: Paceline, prompt: list[int], long_prompt: list[int], usual_tokens: int
) -> tuple[list[float], list[float], float]:
    """Returns a stream's gaps before and during a long prefill, and the prefill's seconds."""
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


async def _first_token_seconds(server: Paceline, prompt: list[int]) -> float:
    async with AsyncClient(server.serving.grpc_address) as client:
        await client.server_info()
        started = time.perf_counter()
        await client.generate(prompt, max_tokens=1)
        return time.perf_counter() - started


async def _waits_behind(server: Paceline, short: list[int], long: list[int]) -> list[float]:
    """Sends the short prompt at random moments. Returns its times over that on an idle server."""
    idle = median([await _first_token_seconds(server, short) for _ in range(5)])
    reading, waits = asyncio.create_task(_first_token_seconds(server, long)), []
    while not (await asyncio.wait([reading], timeout=random.uniform(1, 2)))[0]:
        waits.append(await _first_token_seconds(server, short) / idle)
    return waits


def pacing(options: Namespace, loads: Loads) -> None:
    for quantization in ("none", "int8"):
        print(f"\nWith --quantization {quantization}:")
        _pacing(options, loads, threads=options.threads, quantization=quantization)


def _pacing(options: Namespace, loads: Loads, **flags: object) -> None:
    short, long = loads.text(_SHORT), loads.text(_LONG)
    seconds, multiples = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    with (
        paceline(options.model, **flags) as paced,
        paceline(options.model, pace_prefill=False, **flags) as whole,
    ):
        for server in paced, whole:
            server.run(loads.prefill)
        for _ in range(options.rounds):
            seconds["alone"].append(asyncio.run(_first_token_seconds(paced, long)))
            seconds["whole"].append(asyncio.run(_first_token_seconds(whole, long)))
            usual, gaps, read = asyncio.run(gaps_beside(paced, short, long, _USUAL_TOKENS))
            seconds["beside one stream"].append(read)
            multiples["that stream's gaps"] += [gap / median(usual) for gap in gaps]
            seconds["usual"].append(median(usual))
            waits = asyncio.run(_waits_behind(paced, short, long))
            multiples[f"the first token of a {_SHORT}-token prompt"] += waits
    unpaced, usual = seconds.pop("whole"), seconds.pop("usual")
    print_header(f"A {_LONG}-token prompt", "Seconds", "Against --no-pace-prefill, alone")
    for name, times in seconds.items():
        print_row(name, f"{median(times):.1f}", ratio(times, unpaced))
    print_header("Meanwhile, over the usual", "Median", "90th percentile", "Longest")
    for name, values in multiples.items():
        print_row(name, *(f"{np.percentile(values, rank):.1f}x" for rank in (50, 90, 100)))
    print(f"\nThe usual gap is {1000 * median(usual):.0f} ms.")
