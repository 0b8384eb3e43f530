"""How `LLM`, `run-batch` and `verify` wait out a refusal. The public clients never retry."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

_Reply = TypeVar("_Reply")


class Patience:
    """Sends requests again while a server is busy.

    A refused request waits for as long as the server says, or until another request's answer has
    freed a place.
    """

    def __init__(self) -> None:
        self._answered = asyncio.Condition()

    async def until_answered(
        self,
        send: Callable[[], Awaitable[_Reply]],
        seconds_to_wait: Callable[[_Reply], float | None],
    ) -> _Reply:
        """Returns the first reply for which `seconds_to_wait` gives None."""
        while True:
            reply = await send()
            async with self._answered:
                if (seconds := seconds_to_wait(reply)) is None:
                    self._answered.notify()
                    return reply
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._answered.wait()
