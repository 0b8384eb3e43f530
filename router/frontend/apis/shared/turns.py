"""Runs one turn, and sends its parts whole or as a stream.

It cuts a reply's events into parts, and leaves their spelling to an API.

Invariant: a whole reply takes the same path as a stream, so the two cannot differ.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import msgspec

from paceline.router.frontend.apis.shared.bodies import ChatBody
from paceline.router.frontend.apis.shared.replies import (
    Json,
    check_repeats,
    reply_bytes,
    template_date,
    to_long_json,
    weight_changes,
)
from paceline.router.frontend.apis.shared.translation import chat_request
from paceline.router.frontend.apis.shared.turn_bodies import TurnBody
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.formats.call_syntax import json_or
from paceline.router.frontend.formats.chat_format import Call, Event
from paceline.router.frontend.http.exchange import Exchange
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta


def as_named_events(events: Iterable[Json]) -> bytes:
    """Anthropic's SDK skips an event that has no name."""
    form, encode = b"event: %b\ndata: %b\n\n", msgspec.json.encode
    return b"".join([form % (event["type"].encode(), encode(event)) for event in events])


def arguments_of(call: Call) -> Json | None:
    """Returns None if the call was cut short or cannot be read, as no client may then run it."""
    values = json_or(call.text, None)
    return values if isinstance(values, dict) else None


class TurnWriter(ABC):
    """A part is a run of text or of reasoning, or one call."""

    def __init__(self, body: TurnBody) -> None:
        self.streams, self._returns_ids = body.stream, body.return_token_ids
        self.generation: Generation | None = None  # until the request is accepted
        self._tokens = Delta(0)  # the ids so far, and how they ended
        self._part: Event | None = None
        self._texts: list[str] = []
        self._index = 0  # of the part, among all that have opened

    def start(self, generation: Generation) -> None:
        self.generation = generation

    def add(self, delta: Delta) -> list[Json]:
        """Returns the stream's events for the engine's."""
        tokens = self._tokens
        tokens.token_ids += delta.token_ids
        tokens.weight_changes += delta.weight_changes
        if delta.finish_reason:
            tokens.finish_reason, tokens.stop_string = delta.finish_reason, delta.stop_string
        made: list[Json] = []
        for event in delta.events:
            starts_call = isinstance(event, Call) and event.name
            if starts_call or type(event) is not type(self._part):
                made += self._end_part(last=False)
                self._part = replace(event, text="")
                made += self._opened(self._part)
            if event.text:
                self._texts.append(event.text)
                made += self._grown(event)
        if tokens.finish_reason:
            made += self._end_part(last=True)
        return made

    def spell(self, events: list[Json]) -> bytes:
        return as_named_events(events)

    def _end_part(self, last: bool) -> Iterator[Json]:
        if self._part is not None:
            yield from self._closed(replace(self._part, text="".join(self._texts)), last)
            self._index += 1
        self._part, self._texts = None, []

    def _extensions(self) -> Json:
        """Returns Paceline's own fields of a reply."""
        if self.generation is None:
            return {}
        fields: Json = {"seed": self.generation.request.options.seed}
        fields["system_fingerprint"] = self.generation.fingerprint
        fields |= weight_changes(self._tokens) | template_date(self.generation)
        if self._returns_ids:
            fields["prompt_token_ids"] = list(self.generation.request.prompt)
            if self._tokens.finish_reason:  # or an SDK would keep a first event's empty list
                fields["token_ids"] = list(self._tokens.token_ids)
        return fields

    @abstractmethod
    def reply(self) -> Json:
        """Returns the top-level object, with the parts that have ended."""

    @abstractmethod
    def first_events(self) -> list[Json]: ...

    @abstractmethod
    def last_events(self) -> list[Json]: ...

    @abstractmethod
    def keep_alive_event(self) -> Json: ...

    @abstractmethod
    def _opened(self, part: Event) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, more: Event) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, part: Event, last: bool) -> Iterator[Json]:
        """`part` has all its text."""


async def serve_turn(
    engine: Engine, exchange: Exchange, chat: ChatBody, writer: TurnWriter
) -> None:
    request = await engine.off_loop.unless_small(partial(chat_request, chat), len(exchange.body))
    check = partial(check_repeats, chat, most=engine.limits.max_unread_bytes)
    serving = engine.serve(exchange.caller, request, check=check, whole=not writer.streams)
    async with serving as (generation,):
        writer.start(generation)
        if writer.streams:
            await _stream(exchange, generation, writer)
            return
        (delta,) = await generation.whole()

        def render() -> bytes:
            writer.add(delta)
            return to_long_json(writer.reply())

        size = reply_bytes(chat, [generation])
        await exchange.answer(await engine.off_loop.unless_small(render, size))


async def _stream(exchange: Exchange, generation: Generation, writer: TurnWriter) -> None:
    exchange.expect_events(lambda: writer.spell([writer.keep_alive_event()]))
    await exchange.stream(writer.spell(writer.first_events()))
    async for (delta,) in generation.pieces():
        if events := writer.add(delta):  # sending nothing would put off the next keep-alive
            await exchange.stream(writer.spell(events))
    await exchange.end(writer.spell(writer.last_events()))
