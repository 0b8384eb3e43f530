"""Streams the choices of a chat or a completion as OpenAI's chunks."""

import asyncio
from functools import partial

from paceline.router.frontend.apis.openai.replies import ChatDialect, Dialect, totals
from paceline.router.frontend.apis.shared.bodies import Sampled
from paceline.router.frontend.apis.shared.framing import DONE, as_events
from paceline.router.frontend.apis.shared.replies import Json, prompt_bytes
from paceline.router.frontend.http.exchange import Exchange
from paceline.router.frontend.off_loop import ON_LOOP_BYTES, OffLoop
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta


class ChunkStream:
    """Call `begin`, then `relay` for all the prompts at once, and then `end`."""

    def __init__(
        self,
        exchange: Exchange,
        body: Sampled,
        generations: list[Generation],
        dialect: Dialect,
        first_head: Json,
        head: Json,
    ) -> None:
        """A head is the fields that come before a chunk's choices."""
        self._exchange, self._body, self._generations = exchange, body, generations
        self._dialect, self._first_head, self._head = dialect, first_head, head
        options = body.stream_options
        self._always_counts = options.include_usage and options.continuous_usage_stats
        self._prompt_tokens = sum(len(each.request.prompt) for each in generations)
        self._sent_tokens = 0
        self._heard: set[int] = set()  # These choices have had a chunk.
        self._turn = asyncio.Lock()  # Chunks go out in the order in which they were counted.

    async def begin(self) -> None:
        self._exchange.expect_events()
        await self._exchange.stream(b"")

    async def relay(self, prompt: int, off_loop: OffLoop) -> None:
        generation = self._generations[prompt]
        offset = prompt * len(generation.replies)
        async for deltas in generation.pieces():
            size = self._size(generation, offset, deltas)
            await self._turn.acquire()  # `async with` would cost each token twice as much.
            try:
                if size <= ON_LOOP_BYTES:
                    data = self._render(generation, offset, deltas)
                else:
                    data = await off_loop(partial(self._render, generation, offset, deltas), size)
                await self._exchange.stream(data)
            finally:
                self._turn.release()

    async def end(self) -> None:
        body, last = self._body, []
        if body.stream_options.include_usage or body.usage.include:
            last.append({**self._head, "choices": [], **totals(body, self._generations)})
        await self._exchange.end(as_events(last) + DONE)

    def _size(self, generation: Generation, offset: int, deltas: list[Delta]) -> int:
        size, each, opens = 0, generation.replies[0].token_bytes, False
        for delta in deltas:
            size += len(delta.token_ids) * each + len(delta.routed_experts)
            opens |= offset + delta.index not in self._heard
        return size + prompt_bytes(self._body, generation) if opens else size

    def _render(self, generation: Generation, offset: int, deltas: list[Delta]) -> bytes:
        chunks = []
        for delta in deltas:
            index = offset + delta.index
            # The SDK counts the logprobs of a chat's first chunk twice, so that one is empty.
            if index not in self._heard and isinstance(self._dialect, ChatDialect):
                chunks.append(self._chunk(generation, Delta(delta.index), index))
            chunks.append(self._chunk(generation, delta, index))
            if self._always_counts:
                self._sent_tokens += len(delta.token_ids)
                chunks[-1]["usage"] = {
                    "prompt_tokens": self._prompt_tokens,
                    "completion_tokens": self._sent_tokens,
                    "total_tokens": self._prompt_tokens + self._sent_tokens,
                }
        return as_events(chunks)

    def _chunk(self, generation: Generation, delta: Delta, index: int) -> Json:
        head = self._head if self._heard else self._first_head
        # A reload may have come before the first token.
        head["system_fingerprint"] = self._head["system_fingerprint"] = generation.fingerprint
        choice = self._dialect.choice(generation, delta, index, index not in self._heard)
        self._heard.add(index)
        return {**head, "choices": [choice]}
