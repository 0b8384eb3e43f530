"""A load generator that can drive any server, so that two servers are timed the same way."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

import numpy as np

from paceline.cluster.client import AsyncClient, Options, Prompt

P = TypeVar("P")


@dataclass(frozen=True)
class Progress:
    """One message of a stream. The counts other than `tokens` come with the last."""

    tokens: int
    prompt_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    uncounted_tokens: int = 0  # of a server whose messages do not say how many they hold


@dataclass
class Trace:
    started: float
    messages: list[tuple[float, Progress]] = field(default_factory=list)

    def total(self, name: str) -> int:
        return sum(getattr(progress, name) for _, progress in self.messages)

    @property
    def token_times(self) -> list[float]:
        return [when for when, progress in self.messages if progress.tokens]


@dataclass(frozen=True)
class Summary:
    requests: int
    seconds: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_second: float  # over the whole wall time
    decode_tokens_per_second: float  # of one stream, counted from its first token
    prefill_tokens_per_second: float  # prompt tokens over the times to the first token
    first_token_ms_p50: float
    first_token_ms_p99: float
    token_gap_ms_p50: float
    token_gap_ms_p99: float
    draft_tokens: int
    accepted_draft_tokens: int


async def run_load(
    send: Callable[[P], AsyncIterator[Progress]], prompts: Sequence[P], streams: int
) -> Summary:
    """Sends every prompt once, with at most `streams` open at a time."""
    traces: list[Trace] = []
    pending = iter(prompts)

    async def one_stream() -> None:
        for prompt in pending:
            traces.append(trace := Trace(time.perf_counter()))
            async for progress in send(prompt):
                trace.messages.append((time.perf_counter(), progress))

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(streams, len(prompts))):
                tasks.create_task(one_stream())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return summarise(traces)


def summarise(traces: Sequence[Trace]) -> Summary:
    def total(name: str) -> int:
        return sum(trace.total(name) for trace in traces)

    times = [trace.token_times for trace in traces]
    seconds = max(each[-1] for each in times) - min(trace.started for trace in traces)
    first_tokens = [each[0] - trace.started for each, trace in zip(times, traces, strict=True)]
    gaps = [later - earlier for each in times for earlier, later in pairwise(each)] or [0.0]
    # The tokens of a stream's first message took no measurable decode time.
    untimed = sum(next(p.tokens for _, p in trace.messages if p.tokens) for trace in traces)
    tokens = total("tokens") + total("uncounted_tokens")
    return Summary(
        requests=len(traces),
        seconds=seconds,
        prompt_tokens=total("prompt_tokens"),
        output_tokens=tokens,
        output_tokens_per_second=tokens / seconds,
        decode_tokens_per_second=(tokens - untimed) / sum(gaps) if sum(gaps) else 0.0,
        prefill_tokens_per_second=total("prompt_tokens") / sum(first_tokens),
        first_token_ms_p50=1000 * float(np.percentile(first_tokens, 50)),
        first_token_ms_p99=1000 * float(np.percentile(first_tokens, 99)),
        token_gap_ms_p50=1000 * float(np.percentile(gaps, 50)),
        token_gap_ms_p99=1000 * float(np.percentile(gaps, 99)),
        draft_tokens=total("drafted"),
        accepted_draft_tokens=total("accepted"),
    )


def paceline_sender(
    client: AsyncClient, options: Options
) -> Callable[[Prompt], AsyncIterator[Progress]]:
    async def send(prompt: Prompt) -> AsyncIterator[Progress]:
        async for piece in client.stream(prompt, **options):
            usage, tokens = piece.usage, sum(len(choice.token_ids) for choice in piece.choices)
            yield Progress(
                tokens, usage.prompt_tokens, usage.draft_tokens, usage.accepted_draft_tokens
            )

    return send
