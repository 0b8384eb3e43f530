"""Compares servers in turns and pairs each round's figures, as a machine's speed drifts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import harmonic_mean, median

from benchmarks.loads import Load
from benchmarks.servers import Server
from paceline.cluster.cli.bench.load import Summary


def compare(
    servers: Mapping[str, Server],
    load: Load,
    rounds: int,
    between_turns: Callable[[], None] = lambda: None,
) -> dict[str, list[float]]:
    """Returns each server's figure in each round. A lone stream changes server at every prompt."""
    parts = (
        [replace(load, prompts=[each]) for each in load.prompts] if load.streams == 1 else [load]
    )
    figures: dict[str, list[float]] = {name: [] for name in servers}
    order = list(servers)
    for server in servers.values():
        server.run(replace(load, prompts=[each[:32] for each in load.prompts[:2]], max_tokens=4))
    for _ in range(rounds):
        runs: dict[str, list[Summary]] = {name: [] for name in servers}
        for part in parts:
            for name in order:
                runs[name].append(servers[name].run(part))
                between_turns()
            order.reverse()
        for name, summaries in runs.items():
            weights = [summary.output_tokens for summary in summaries]
            figures[name].append(harmonic_mean(list(map(load.read, summaries)), weights))
    return figures


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Shows the median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def speed(figures: Sequence[float]) -> str:
    return f"{median(figures):.1f}"


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
