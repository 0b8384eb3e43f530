"""Anthropic's Messages API, with its conventions over HTTP.

Anthropic's conventions over HTTP: either key header, its shape of error, and named events.

Anthropic's Messages API.
"""

from functools import partial
from typing import Any

from starlette.datastructures import Headers

from paceline.router.errors import ContextOverflow
from paceline.router.frontend.apis.anthropic.bodies import MessagesBody
from paceline.router.frontend.apis.anthropic.replies import MessageWriter
from paceline.router.frontend.apis.anthropic.translation import as_chat
from paceline.router.frontend.apis.shared.bodies import ChatBody
from paceline.router.frontend.apis.shared.reading import read_body
from paceline.router.frontend.apis.shared.translation import chat_tokens
from paceline.router.frontend.apis.shared.turns import as_named_events, serve_turn
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.exchange import Exchange, Handler, HttpError
from paceline.router.frontend.ports import bearer_key

MESSAGES_PATH = "/v1/messages"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    431: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicFraming:
    wrong_key = (
        "the API key is missing or wrong; send it as 'x-api-key: KEY' or "
        "'Authorization: Bearer KEY', which is read first"
    )

    def key_in(self, headers: Headers) -> str:
        """With a token for this server, Claude Code may still send a key that is Anthropic's."""
        return bearer_key(headers.get("authorization", "")) or headers.get("x-api-key", "")

    def error_body(self, error: HttpError) -> Any:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": _message(error)}}

    def error_events(self, error: HttpError) -> bytes:
        return as_named_events([self.error_body(error)])


def _message(error: HttpError) -> str:
    """Clients match Anthropic's words for an overflow, and some read the numbers in them."""
    if not isinstance(overflow := error.cause, ContextOverflow):
        return error.message
    if overflow.tokens is None:
        return f"prompt is too long. {error.message}"
    counts = f"{overflow.tokens} tokens > {overflow.most_tokens} maximum"
    return f"prompt is too long: {counts}. {error.message}"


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
        return body, await engine.off_loop.unless_small(recast, len(exchange.body))
