"""Runs one turn on the engine, and sends it whole or as a stream."""

from functools import partial

from paceline.router.api.http_exchange import Exchange
from paceline.router.api.openai import sizes
from paceline.router.api.openai.bodies import ChatBody
from paceline.router.api.openai.long_json import to_long_json
from paceline.router.api.openai.translation import chat_request
from paceline.router.api.turns.writer import TurnWriter
from paceline.router.engine.engine import Engine
from paceline.router.output.generation import Generation


async def serve_turn(
    engine: Engine, exchange: Exchange, chat: ChatBody, writer: TurnWriter
) -> None:
    request = await engine.off_loop(partial(chat_request, chat), len(exchange.body))
    check = partial(sizes.check_repeats, chat, most=engine.limits.max_unread_bytes)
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

        await exchange.answer(await engine.off_loop(render, sizes.reply_bytes(chat, [generation])))


async def _stream(exchange: Exchange, generation: Generation, writer: TurnWriter) -> None:
    exchange.expect_events(lambda: writer.spell([writer.keep_alive_event()]))
    await exchange.stream(writer.spell(writer.first_events()))
    async for (delta,) in generation.pieces():
        if events := writer.add(delta):  # sending nothing would put off the next keep-alive
            await exchange.stream(writer.spell(events))
    await exchange.end(writer.spell(writer.last_events()))
