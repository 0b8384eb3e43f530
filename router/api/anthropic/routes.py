"""Anthropic's Messages API."""

from functools import partial

from paceline.router.api.anthropic.bodies import MessagesBody
from paceline.router.api.anthropic.framing import MESSAGES_PATH, AnthropicFraming
from paceline.router.api.anthropic.replies import MessageWriter
from paceline.router.api.anthropic.translation import as_chat
from paceline.router.api.http_exchange import Exchange, Handler
from paceline.router.api.openai.bodies import ChatBody
from paceline.router.api.openai.reading import read_body
from paceline.router.api.openai.translation import chat_tokens
from paceline.router.api.turns.serving import serve_turn
from paceline.router.engine.engine import Engine


class AnthropicApi:
    framing = AnthropicFraming()

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def routes(self) -> list[tuple[str, str, Handler]]:
        return [
            ("POST", MESSAGES_PATH, self._message),
            ("POST", f"{MESSAGES_PATH}/count_tokens", self._count_tokens),
        ]

    async def _message(self, exchange: Exchange) -> None:
        body, chat = await self._read(exchange)
        engine = self._engine
        writer = MessageWriter(body, exchange.id, engine.model.name, engine.validator.lengths)
        await serve_turn(engine, exchange, chat, writer)

    async def _count_tokens(self, exchange: Exchange) -> None:
        _, chat = await self._read(exchange)
        tokenize = partial(chat_tokens, chat, self._engine.validator)
        tokens = await self._engine.off_loop(tokenize, len(exchange.body))
        await exchange.answer({"input_tokens": len(tokens)})

    async def _read(self, exchange: Exchange) -> tuple[MessagesBody, ChatBody]:
        engine = self._engine
        exchange.reply_headers["request-id"] = exchange.id
        body = await read_body(engine, MessagesBody, exchange)
        recast = partial(as_chat, body, can_think=engine.model.HasField("thinking"))
        return body, await engine.off_loop(recast, len(exchange.body))
