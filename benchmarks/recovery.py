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


def recovery(options: Namespace, loads: Loads) -> None:
    print_header("Two ranks, one killed", "Longest pause, seconds", "Same tokens")
    with paceline(options.model, ranks=2, max_restarts=2 * options.rounds) as server:
        for prompts in (loads.chat[:1], loads.chat):
            _, expected = asyncio.run(_streams(server, prompts, kill=False))
            runs = [asyncio.run(_streams(server, prompts, True)) for _ in range(options.rounds)]
            pauses = [pause for pause, _ in runs]
            print_row(
                f"{len(prompts)} stream(s)",
                f"{median(pauses):.1f} ({min(pauses):.1f} to {max(pauses):.1f})",
                "yes" if all(replies == expected for _, replies in runs) else "NO",
            )
