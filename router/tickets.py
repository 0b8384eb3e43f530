"""A frontend's record of its open requests, and of the tokens that have come for them.

Invariant: the core may run on past a stop string, so a choice's tokens, drafts and ending are
counted here, from what its listener keeps.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from paceline.proto.frontend_pb2 import (
    Answer,
    Call,
    Error,
    NewWeights,
    Statistics,
    Stopped,
    Tokens,
    Update,
)
from paceline.router import messages
from paceline.router.calls import Calls
from paceline.router.errors import Aborted, RequestError
from paceline.router.messages import STREAM_STEP, WANTS_LOGPROBS
from paceline.router.request import Request
from paceline.router.updates import ChoiceStatistics, Ending, Listener, TokenUpdate


class _Stream:
    """What has come of one choice."""

    def __init__(self, ticket: "Ticket", choice: int, queued: Statistics) -> None:
        self.ticket, self.choice = ticket, choice
        self.tokens: list[int] = []
        self.ending: Ending | None = None
        self.last_token = 0.0
        self.drafted = 0
        self.accepted: Counter[int] = Counter()
        self.statistics = queued  # These are the latest from the core.

    def note_drafts(self, drafted: int, length_before: int) -> None:
        """Call it once the listener has had its chance to trim the step's tokens."""
        self.drafted += drafted
        self.accepted[max(len(self.tokens) - length_before - 1, 0)] += 1

    def note_statistics(self, statistics: Statistics) -> None:
        if self.ending is None:
            self.statistics, self.last_token = statistics, statistics.last_token


class Inbox:
    """Hands the core's news to the listeners that still want it."""

    def __init__(self) -> None:
        self.tickets: dict[int, tuple[Ticket, Listener]] = {}
        self.streams: dict[int, tuple[_Stream, Callable[[TokenUpdate], None]]] = {}
        self.fingerprint = ""  # A new listener takes these weights to be the ones that serve.
        self._next_stream = 0

    def number_streams(self, request: Request) -> range:
        first = self._next_stream + (WANTS_LOGPROBS if request.options.HasField("logprobs") else 0)
        self._next_stream += STREAM_STEP * max(request.options.n, 1)
        return range(first, self._next_stream, STREAM_STEP)

    def take_tokens(self, message: Tokens) -> None:
        """This loop runs for every token of the frontend."""
        tokens, logprobs, now = messages.read_tokens(message), message.logprobs[:], message.time
        find, end, scored = self.streams.get, 0, 0
        numbers = messages.read_streams(message)
        for number, new, drafted in zip(numbers, message.counts, message.drafted, strict=True):
            start, end = end, end + new
            scores: Sequence[bytes] = ()
            if number & WANTS_LOGPROBS:
                scores, scored = logprobs[scored : scored + new], scored + new
            if found := find(number):
                stream, on_update = found
                own, before = tokens[start:end], len(stream.tokens)
                stream.tokens += own
                stream.last_token = now
                on_update(TokenUpdate(stream.choice, own, None, scores, None, (), b"", drafted))
                if drafted:
                    stream.note_drafts(drafted, before)

    def take_update(self, message: Update) -> None:
        if not (found := self.streams.get(message.stream)):
            return
        stream, on_update = found
        update = messages.read_update(message, stream.choice, stream.ticket.codebooks)
        before = len(stream.tokens)
        stream.tokens += update.tokens
        stream.note_statistics(message.statistics)
        on_update(update)
        if update.drafted:
            stream.note_drafts(update.drafted, before)
        if update.ending and stream.ending is None:
            stream.ticket.trim(stream.choice, len(stream.tokens), update.ending)

    def take_stopped(self, message: Stopped) -> None:
        if not (found := self.tickets.get(message.prompt)):
            return
        ticket, listener = found
        ticket.note_statistics(message.statistics)
        ticket.stop_listening()
        if message.HasField("error"):
            listener.on_error(messages.read_error(message.error))
        else:
            listener.on_abort()

    def fail_all(self, error: Error) -> None:
        for prompt in list(self.tickets):
            self.take_stopped(Stopped(prompt=prompt, error=error))

    def take_new_weights(self, message: NewWeights) -> None:
        if found := self.tickets.get(message.prompt):
            _, listener = found
            listener.on_new_weights(message.fingerprint)


class Ticket:
    """A frontend's hold on one prompt and its choices."""

    def __init__(self, calls: Calls, inbox: Inbox, numbers: range, codebooks: int) -> None:
        self.number, self.codebooks = numbers.start, codebooks
        self.has_failed = False
        self._calls, self._inbox, self._numbers = calls, inbox, numbers
        self._streams: list[_Stream] = []
        self._arrived = 0.0

    @property
    def is_unfinished(self) -> bool:
        return any(stream.ending is None for stream in self._streams)

    def submit(self, listener: Listener, arrived: float) -> None:
        """Queues the prompt. `listener` hears of it from now until the reservation ends."""
        inbox, queued = self._inbox, Statistics(queued=time.monotonic())
        self._arrived = arrived
        self._streams = [_Stream(self, choice, queued) for choice in range(len(self._numbers))]
        if self._calls.loss:
            listener.on_error(messages.read_error(self._calls.loss))
            return
        inbox.tickets[self.number] = self, listener
        for number, stream in zip(self._numbers, self._streams, strict=True):
            inbox.streams[number] = stream, listener.on_update
        call = Call()
        start = call.start
        start.prompt, start.arrived, start.fingerprint = self.number, arrived, inbox.fingerprint
        self._calls.tell(call)

    def trim(self, choice: int, length: int, ending: Ending) -> None:
        """Ends one choice after its first `length` tokens, as a stop string does."""
        stream = self._streams[choice]
        del stream.tokens[length:]
        stream.ending = ending
        self._inbox.streams.pop(self._numbers[choice], None)
        if not self.codebooks:  # Speech finishes only once its audio has been made.
            self._finish(stream, ending)

    def abort(self) -> None:
        """Ends every choice, with no further word to the listener."""
        if self.stop_listening():
            self._calls.tell(Call(abort=self.number))

    def close(self, error: RequestError | None, *, owes_audio: bool) -> None:
        """Says how the request ended, for the metrics. Call it once, before the release."""
        self.has_failed = error is not None and not isinstance(error, Aborted)
        if self.codebooks and not owes_audio:
            for stream in self._streams:
                if stream.ending:
                    self._finish(stream, stream.ending)

    def statistics(self, choice: int) -> ChoiceStatistics:
        stream = self._streams[choice]
        return ChoiceStatistics(
            times=messages.read_times(stream.statistics, self._arrived, stream.last_token),
            cached_tokens=stream.statistics.cached_tokens,
            drafted=stream.drafted,
            accepted=dict(stream.accepted),
            preemptions=stream.statistics.preemptions,
        )

    def tokens(self, choice: int) -> list[int]:
        """Returns all that a choice has generated so far."""
        return self._streams[choice].tokens[:]

    def note_statistics(self, statistics: Iterable[Statistics]) -> None:
        """Takes one entry for each choice, if there are any, and leaves the rest."""
        for stream, each in zip(self._streams, statistics, strict=False):
            stream.note_statistics(each)

    def stop_listening(self) -> bool:
        """Returns whether anyone was listening."""
        for number in self._numbers:
            self._inbox.streams.pop(number, None)
        return self._inbox.tickets.pop(self.number, None) is not None

    def _finish(self, stream: _Stream, ending: Ending) -> None:
        call = Call()
        finish = call.finish
        finish.prompt, finish.choice, finish.time = self.number, stream.choice, stream.last_token
        finish.length, finish.ending = len(stream.tokens), ending.value
        self._calls.tell(call)


class Reservation:
    """One request's places in the queue, which it holds while its prompts are prepared."""

    def __init__(self, calls: Calls, inbox: Inbox, number: int) -> None:
        self._calls, self._inbox, self._number = calls, inbox, number
        self._tickets: list[Ticket] = []

    async def hold(self, choices: int, seeds: int) -> list[int]:
        """Takes places, unless the server is closed or full. Returns so many fresh seeds."""
        call = Call()
        call.reserve.request, call.reserve.choices = self._number, choices
        call.reserve.seeds = seeds
        return (await self._calls.ask(call)).seeds[:]

    async def seat(self, request: Request) -> Ticket:
        """Adds a prompt with all its choices, or refuses it if too many tokens would wait."""
        numbers, call = self._inbox.number_streams(request), Call()
        call.seat.request, call.seat.prompt = self._number, numbers.start
        messages.write_request(request, call.seat)
        await self._calls.ask(call)
        ticket = Ticket(self._calls, self._inbox, numbers, request.parameters.codebooks)
        self._tickets.append(ticket)
        return ticket

    def release(self, then: Callable[[], None]) -> None:
        """Frees all that it holds, and calls `then` once its tickets' statistics are final."""
        call = Call()
        call.release.request = self._number
        for ticket in self._tickets:
            ticket.stop_listening()
            if ticket.has_failed:
                call.release.failed_prompts.append(ticket.number)

        def take_statistics(answer: Answer) -> None:
            statistics = iter(answer.statistics)
            for ticket in self._tickets:
                ticket.note_statistics(statistics)
            then()

        if any(ticket.is_unfinished for ticket in self._tickets):
            self._calls.ask_then(call, take_statistics)
        else:
            self._calls.tell(call)
            then()
