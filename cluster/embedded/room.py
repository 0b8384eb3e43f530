"""Makes a cluster's only frontend wait for room in the core's queue, where others are refused.

Invariant: it counts what is open, which is never less than what waits, so the core has room for
whatever it lets through. The one exception is a request's later prompts. They do not wait, as two
requests that each held a part of the room could then wait for each other.
"""

import asyncio
from collections.abc import Callable

from paceline.proto.control_pb2 import Limits
from paceline.router.client import CoreClient, Reservation, Ticket
from paceline.router.request import Request


def most_open_choices(limits: Limits) -> int:
    return min(limits.max_waiting, limits.max_open_choices or limits.max_waiting)


class _Allowance:
    """A semaphore whose takers each need their own amount, and are served in order."""

    def __init__(self, most: int) -> None:
        self._most, self._taken = most, 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def wait_for(self, amount: int) -> None:
        """An amount that can never fit goes alone, so that the core can refuse it by name."""
        async with self._turn:
            while self._taken and self._taken + amount > self._most:
                self._freed.clear()
                await self._freed.wait()

    def take(self, amount: int) -> None:
        self._taken += amount

    def give_back(self, amount: int) -> None:
        self._taken -= amount
        self._freed.set()


class Room:
    """Counts the choices and the prompt tokens of all the open requests."""

    def __init__(self, core: CoreClient) -> None:
        self._core = core
        self._choices = _Allowance(most_open_choices(core.limits))
        self._tokens = _Allowance(core.limits.max_waiting_tokens)

    def reservation(self) -> "_WaitingReservation":
        return _WaitingReservation(self._core.reservation(), self._choices, self._tokens)


class _WaitingReservation:
    def __init__(self, places: Reservation, choices: _Allowance, tokens: _Allowance) -> None:
        self._places, self._choices, self._tokens = places, choices, tokens
        self._own_choices = self._own_tokens = 0

    async def hold(self, choices: int, seeds: int) -> list[int]:
        await self._choices.wait_for(choices)
        self._choices.take(choices)
        self._own_choices = choices
        return await self._places.hold(choices, seeds)

    async def seat(self, request: Request) -> Ticket:
        tokens = len(request.prompt) * max(request.options.n, 1)
        if not self._own_tokens:
            await self._tokens.wait_for(tokens)
        self._tokens.take(tokens)
        self._own_tokens += tokens
        return await self._places.seat(request)

    def release(self, then: Callable[[], None]) -> None:
        self._places.release(then)
        self._choices.give_back(self._own_choices)
        self._tokens.give_back(self._own_tokens)
