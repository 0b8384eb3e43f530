"""Counts the replies that an OpenAI server changes when it is under load."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paceline.cluster.cli.bench.openai_client import OpenAiServer, is_chat, output_of
from paceline.cluster.cli.http_connections import ServerError
from paceline.cluster.client import Prompt


@dataclass
class _Reply:
    text: str = ""
    tokens: list[Any] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def has_the_tokens_of(self, other: "_Reply") -> bool:
        return (self.text, self.tokens) == (other.text, other.tokens)


@dataclass(frozen=True)
class Changes:
    """Each count compares a reply with that of the same request when it was first sent alone."""

    requests: int
    changed_when_repeated_alone: int
    changed_under_load: int  # in tokens or logprobs
    tokens_changed_under_load: int


async def count_changes(
    server: OpenAiServer, fields: Mapping[str, Any], prompts: Sequence[Prompt], streams: int
) -> Changes:
    async def send_all(at_once: int) -> list[_Reply]:
        places = asyncio.Semaphore(at_once)

        async def send(seed: int, prompt: Prompt) -> _Reply:
            async with places:
                return await _ask(server, prompt, {**fields, "seed": seed})

        return await asyncio.gather(*(send(*each) for each in enumerate(prompts, 1)))

    alone, again, loaded = await send_all(1), await send_all(1), await send_all(streams)
    pairs = list(zip(alone, loaded, strict=True))
    return Changes(
        len(prompts),
        sum(first != second for first, second in zip(alone, again, strict=True)),
        sum(first != second for first, second in pairs),
        sum(not first.has_the_tokens_of(second) for first, second in pairs),
    )


async def _ask(server: OpenAiServer, prompt: Prompt, fields: Mapping[str, Any]) -> _Reply:
    scores = {"logprobs": True, "top_logprobs": 1} if is_chat(prompt) else {"logprobs": 1}
    reply = _Reply()
    async for chunk in server.chunks(prompt, {**fields, **scores}):
        for choice in chunk.get("choices") or ():
            reply.text += output_of(choice)
            for token, logprob in _scored_tokens(choice.get("logprobs") or {}):
                reply.tokens.append(token)
                reply.logprobs.append(logprob)
    if reply.text and not reply.logprobs:
        raise ServerError("the server sends no logprobs, so only its texts could be compared")
    return reply


def _scored_tokens(logprobs: Mapping[str, Any]) -> Iterator[tuple[Any, float]]:
    """Reads a completion's logprobs or a chat's, whose shape llama.cpp gives completions too."""
    for entry in logprobs.get("content") or ():
        yield entry.get("bytes") or entry["token"], entry["logprob"]
    yield from zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=False)
