"""A generation is one prompt's replies, one for each choice, and what its client has yet to read.

Invariants:
- What a stream's client has not read is bounded. Past the limit the request alone fails.
- So is what is held until a request ends: an unstreamed reply, and routed experts. That limit is
  applied before the first token, so no reply is computed and then dropped.
- Updates are read as they come, so a stop string ends its sequence even if no client is reading.
"""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice
from typing import NamedTuple, NoReturn

from paceline.proto.inference_pb2 import Usage
from paceline.proto.routed_experts import row_bytes
from paceline.router.client import Ticket
from paceline.router.errors import InvalidRequest, NotReady, RequestError, TooMuchUnread
from paceline.router.frontend.output.reply import Delta, Reply
from paceline.router.request import Request, token_bytes
from paceline.router.updates import ChoiceStatistics, Ending, TokenUpdate

MAX_HELD_REPLY_BYTES = 256 << 20
_READERS_AT_A_TIME = 16


class Wakeup:
    """Stays set until its one reader has heard. It costs less than an `asyncio.Event`."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        if self._waiter is None or self._waiter.done():
            self._is_set = True
        else:
            self._waiter.set_result(None)

    def next(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        self._waiter = loop.create_future()
        if self._is_set:
            self._is_set = False
            self._waiter.set_result(None)
        return self._waiter


class Waker:
    """Wakes readers a few at a time, so that no step and no new request waits for all their writes.

    A busy frontend thus sends fewer, larger messages, and the ranks do not slow down.
    """

    def __init__(self) -> None:
        self._due: dict[Wakeup, None] = {}
        self._has_due = asyncio.Event()

    def set_soon(self, news: Wakeup) -> None:
        if not self._due:
            self._has_due.set()
        self._due[news] = None

    async def run(self) -> NoReturn:
        while True:
            await self._has_due.wait()
            self._has_due.clear()
            while self._due:
                for news in list(islice(self._due, _READERS_AT_A_TIME)):
                    del self._due[news]
                    news.set()
                await asyncio.sleep(0)


class Delivery(NamedTuple):
    """How the generations of one request reach their client."""

    waker: Waker
    fingerprint: str  # It names the weights that are serving now.
    answered_together: list[Reply]  # All these replies go out under one fingerprint.
    most_unread: int | None  # A stream may fall so many bytes behind. None holds replies whole.


class Generation:
    """What an API holds while a prompt runs: it reads `pieces`, or waits for the `whole`.

    It is also the core's `Listener` for that prompt.
    """

    def __init__(self, replies: list[Reply], ticket: Ticket, delivery: Delivery) -> None:
        self.replies = replies  # They are in order of choice.
        self.request = replies[0].request
        self.fingerprint = delivery.fingerprint  # These weights make its first token.
        self.error: RequestError | None = None
        self._ticket, self._waker = ticket, delivery.waker
        self._answered_together = delivery.answered_together
        self._reloaded = ""  # It names the latest weights, if they came after the first token.
        self._latest_of: dict[int, str] = {}  # These are the weights that each choice has reported.
        self._news = Wakeup()
        self._running = len(replies)
        self._unread: set[int] = set()
        self._most_unread, self._unread_bytes = delivery.most_unread, 0

    @property
    def ended(self) -> bool:
        return self.error is not None or not self._running

    @property
    def settled(self) -> bool:
        """Nothing can change how it ends."""
        return self.ended

    async def pieces(self) -> AsyncIterator[list[Delta]]:
        """A slow reader gets fewer, larger pieces. The tokens before an error come first."""
        loop = asyncio.get_running_loop()
        while True:
            await self._news.next(loop)
            ended, error = self.ended, self.error
            if deltas := self._take():
                yield deltas
            if error:
                raise error
            if ended:
                return

    async def whole(self) -> list[Delta]:
        while not self.ended:
            await self._news.next(asyncio.get_running_loop())
        if self.error:
            raise self.error
        return self._take()

    def statistics(self) -> list[ChoiceStatistics]:
        return [self._ticket.statistics(choice) for choice in range(len(self.replies))]

    def tokens(self, choice: int) -> list[int]:
        """Returns all of a choice's tokens, read or not."""
        return self._ticket.tokens(choice)

    def usage(self) -> Usage:
        choices = self.statistics()
        accepted: dict[int, int] = {}
        for each in choices:
            for count, steps in each.accepted.items():
                accepted[count] = accepted.get(count, 0) + steps
        most = max(accepted, default=-1)
        return Usage(
            prompt_tokens=len(self.request.prompt),
            completion_tokens=sum(reply.length for reply in self.replies),
            reasoning_tokens=sum(reply.reasoning_tokens for reply in self.replies),
            cached_tokens=choices[0].cached_tokens,
            draft_tokens=sum(each.drafted for each in choices),
            accepted_draft_tokens=sum(count * steps for count, steps in accepted.items()),
            steps_by_accepted_drafts=[accepted.get(count, 0) for count in range(most + 1)],
        )

    def start(self, arrived: float) -> None:
        self._ticket.submit(self, arrived)

    def fail(self, error: RequestError) -> None:
        """Ends every choice with this error, unless it is too late to matter."""
        if not self.settled:
            self.error = error
            self._ticket.abort()
            self._news.set()

    def close(self) -> None:
        """Tells the core that its reader has left."""
        self._ticket.close(self.error, owes_audio=False)

    def on_update(self, update: TokenUpdate) -> None:
        choice = update.choice
        reply = self.replies[choice]
        if reply.ending is not None:
            return
        tokens = reply.add(update)
        if reply.ending is not None:
            self._running -= 1
            if reply.ending is not update.ending:
                self._ticket.trim(choice, reply.length, reply.ending)
        if self.error:
            return  # Another of its choices has failed in the same step.
        if self._reloaded and tokens:
            self._note_weights(reply, tokens)
        self._unread.add(choice)
        self.error = reply.error
        if self._most_unread is not None:
            self._unread_bytes += tokens * reply.token_bytes
            if self._unread_bytes > self._most_unread:
                self.error = TooMuchUnread(
                    f"over {self._most_unread} bytes of the stream were unread "
                    "(--max-unread-bytes); read it as it comes"
                )
        elif self._running and not self.error:
            return  # Its reader wants to hear of the end alone.
        if self.error:
            self._ticket.abort()
        self._waker.set_soon(self._news)

    def on_new_weights(self, fingerprint: str) -> None:
        if any(reply.length for reply in self._answered_together):
            self._reloaded = fingerprint
        else:
            self.fingerprint = fingerprint

    def on_abort(self) -> None:
        for choice, reply in enumerate(self.replies):
            if not reply.ended:
                reply.abort()
                self._unread.add(choice)
        self._running = 0
        self._news.set()

    def on_error(self, error: RequestError) -> None:
        self.fail(error)

    def _note_weights(self, reply: Reply, new_tokens: int) -> None:
        choice = reply.request.choice
        if self._reloaded != self._latest_of.get(choice, self.fingerprint):
            self._latest_of[choice] = self._reloaded
            reply.note_weight_change(reply.length - new_tokens, self._reloaded)

    def _take(self) -> list[Delta]:
        deltas = []
        for choice in sorted(self._unread):
            delta = self.replies[choice].take()
            if delta.token_ids or delta.finish_reason:
                deltas.append(delta)
        self._unread.clear()
        self._unread_bytes = 0
        return deltas


class Verification(Generation):
    """Makes a reply again, to compare it with expected tokens. Half a check is no verdict."""

    @property
    def first_mismatch(self) -> int | None:
        """This is None if the model made just those tokens, and ended with them."""
        (reply,) = self.replies
        is_whole = reply.length == len(self.request.parameters.expected_tokens)
        return None if is_whole and reply.ending is not Ending.MISMATCH else reply.length

    def on_new_weights(self, fingerprint: str) -> None:
        self.fail(NotReady("the weights changed during the verification"))

    def on_abort(self) -> None:
        self.fail(NotReady("a pause aborted the verification"))


def fit_held_reply(request: Request, most_bytes: int, *, whole: bool, may_lower: bool) -> None:
    """`most_bytes` is for each choice. A `max_tokens` that the client left open is lowered."""
    options = request.options
    each = row_bytes(request.routed_experts) if request.routed_experts else 0
    if whole:
        each += token_bytes(options.logprobs if options.HasField("logprobs") else None)
    if options.max_tokens * each <= most_bytes:
        return
    most = most_bytes // each
    if not may_lower or most < options.min_tokens:
        advice = "lower it or n" if request.routed_experts else "lower it or n, or stream the reply"
        raise InvalidRequest(
            f"max_tokens is {options.max_tokens}, but only {most} tokens of each choice can be "
            f"held until the reply ends; {advice}",
            "max_tokens",
        )
    options.max_tokens = most
