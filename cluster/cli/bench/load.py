"""Makes prompts and a load for any server, so that two servers are timed the same way."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from paceline.cluster.cli.text_input import BadInput, read_text
from paceline.cluster.client import AsyncClient, Options, Prompt

P = TypeVar("P")
# Each is one token after a space, in the usual vocabularies.
_WORDS = (
    "the of and to in is that for it with as was on be by at this have from or one had not but "
    "what all were when we there can an your which their said if do will each about how up out "
    "them then she many some so these would other into has more her two like him see time could"
)


@dataclass(frozen=True)
class Progress:
    """This is one message of a stream. The counts other than `tokens` come with the last."""

    tokens: int
    prompt_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    uncounted_tokens: int = 0  # of a server whose messages do not say how many they hold


class _Arrival(NamedTuple):
    when: float
    progress: Progress


@dataclass
class _Trace:
    started: float
    messages: list[_Arrival] = field(default_factory=list)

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
    traces: list[_Trace] = []
    pending = iter(prompts)

    async def one_stream() -> None:
        for prompt in pending:
            traces.append(trace := _Trace(time.perf_counter()))
            async for progress in send(prompt):
                trace.messages.append(_Arrival(time.perf_counter(), progress))

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(streams, len(prompts))):
                tasks.create_task(one_stream())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return _summarise(traces)


def _summarise(traces: Sequence[_Trace]) -> Summary:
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


class _Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str


class _Line(BaseModel):
    messages: list[_Message] | None = Field(None, min_length=1)
    prompt: str | list[Annotated[int, Field(ge=0, lt=2**32)]] | None = None


def read_workload(path: Path) -> list[Prompt]:
    """Reads JSON lines, each with `messages`, or with a `prompt` of text or token ids."""
    # Not splitlines, which also splits at characters that JSON strings may hold.
    lines = read_text(path).split("\n")
    prompts = [
        _parse(line, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise BadInput(f"{path} holds no prompts")
    return prompts


def _parse(text: str, where: str) -> Prompt:
    try:
        line = _Line.model_validate_json(text)
    except ValidationError as error:
        cause = error.errors()[-1]
        field = ".".join(str(part) for part in cause["loc"] if "[" not in str(part))
        raise BadInput(": ".join(filter(None, [where, field, cause["msg"]]))) from None
    if line.messages:
        return [message.model_dump() for message in line.messages]
    if not line.prompt:
        raise BadInput(f'{where}: expected "messages" or "prompt"')
    return line.prompt


def random_prompts(count: int, tokens: int, vocab_size: int) -> list[Prompt]:
    """They are unseeded, so that a second run does not find them in the prefix cache."""
    return [random.choices(range(vocab_size), k=tokens) for _ in range(count)]


def random_texts(count: int, words: int) -> list[Prompt]:
    """Makes prompts for a server whose vocabulary is unknown."""
    choices = _WORDS.split()
    return [" ".join(random.choices(choices, k=words)) for _ in range(count)]
