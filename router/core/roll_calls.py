"""Lets the core hear all that its frontends have said so far, before a refusal or a scrape.

A client may get the end of one reply, and send its next request through another frontend, while
the release of the first is still on its way. That request must not be refused for lack of room,
and a scrape must count the reply that has ended.
"""

import asyncio
from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple

MOST_SECONDS = 0.5  # A frozen frontend delays an answer by so much.


class _RollCall(NamedTuple):
    absent: set[int]
    then: Callable[[], None]
    timeout: asyncio.TimerHandle


class RollCalls:
    """The roll calls that some frontend has yet to answer."""

    def __init__(self) -> None:
        self._open: dict[int, _RollCall] = {}
        self._numbers = count()

    def begin(self, frontends: Iterable[int], then: Callable[[], None]) -> int:
        """Returns the number to send them. `then` is called once all have answered or left."""
        number = next(self._numbers)
        timeout = asyncio.get_running_loop().call_later(MOST_SECONDS, self._end, number)
        self._open[number] = _RollCall(set(frontends), then, timeout)
        return number

    def note_answer(self, frontend: int, number: int) -> None:
        if roll_call := self._open.get(number):
            roll_call.absent.discard(frontend)
            if not roll_call.absent:
                self._end(number)

    def note_left(self, frontend: int) -> None:
        for number in list(self._open):
            self.note_answer(frontend, number)

    def _end(self, number: int) -> None:
        roll_call = self._open.pop(number)
        roll_call.timeout.cancel()
        roll_call.then()
