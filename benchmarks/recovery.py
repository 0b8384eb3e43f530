"""Measures how long streams pause when a rank is killed."""

import asyncio
import time
from argparse import Namespace
from itertools import pairwise
from statistics import median

from benchmarks.loads import Loads
from benchmarks.rounds import print_header, print_row
from benchmarks.servers import Paceline, paceline
from paceline.cluster.client import AsyncClient

_TOKENS, _TOKENS_BEFORE_THE_KILL = 24, 16


async def _streams(server: Paceline, prompts: list[list[int]], kill: bool) -> tuple[float, object]:
    """Returns the longest gap in any stream, and all their tokens."""
    victims = [server.supervisor.children[-1]] * kill

    async def read(client: AsyncClient, prompt: list[int]) -> tuple[float, list[int]]:
        times, tokens = [], list[int]()
        async for piece in client.stream(prompt, max_tokens=_TOKENS, ignore_eos=True, seed=0):
            times.append(time.perf_counter())
            tokens += piece.choices[0].token_ids
            if victims and len(tokens) >= _TOKENS_BEFORE_THE_KILL:
                victims.pop().process.kill()
        return max(later - earlier for earlier, later in pairwise(times)), tokens

    async with AsyncClient(server.serving.grpc_address) as client:
        gaps, replies = zip(*await asyncio.gather(*(read(client, p) for p in prompts)), strict=True)
    return max(gaps), replies


async def _restart(server: Paceline) -> float:
    """Returns the time from a kill until a prompt of one token has its reply."""
    async with AsyncClient(server.serving.grpc_address) as client:
        await client.server_info()
        started = time.perf_counter()
        server.supervisor.children[-1].process.kill()
        await client.generate([5], max_tokens=1)
        return time.perf_counter() - started


def _seconds(times: list[float]) -> str:
    return f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def recovery(options: Namespace, loads: Loads) -> None:
    columns = "Until an idle server answers", "Longest pause of 1 stream", "Of 16", "Same tokens"
    print_header("Seconds after a rank is killed", *columns)
    for ranks, rounding in (1, "none"), (1, "int4"), (2, "none"):
        flags = {"ranks": ranks, "quantization": rounding, "max_restarts": 3 * options.rounds}
        with paceline(options.model, **flags) as server:
            cells, same = (
                [_seconds([asyncio.run(_restart(server)) for _ in range(options.rounds)])],
                True,
            )
            for prompts in (loads.chat[:1], loads.chat):
                _, expected = asyncio.run(_streams(server, prompts, kill=False))
                runs = [asyncio.run(_streams(server, prompts, True)) for _ in range(options.rounds)]
                cells.append(_seconds([pause for pause, _ in runs]))
                same &= all(replies == expected for _, replies in runs)
        print_row(f"{ranks} rank(s), --quantization {rounding}", *cells, "yes" if same else "NO")
