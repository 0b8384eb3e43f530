"""/v1/verify takes the body of a request to any of the APIs, with the tokens of its reply."""

from functools import partial
from typing import Literal

from paceline.proto.inference_pb2 import VerifyRequest
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.anthropic import translation as messages
from paceline.router.frontend.apis.anthropic.bodies import MessagesBody
from paceline.router.frontend.apis.openai.bodies import CompletionBody, completion_requests
from paceline.router.frontend.apis.responses import translation as responses
from paceline.router.frontend.apis.responses.bodies import ResponsesBody
from paceline.router.frontend.apis.responses.tools import Toolbox
from paceline.router.frontend.apis.responses.translation import fitted
from paceline.router.frontend.apis.shared import translation
from paceline.router.frontend.apis.shared.bodies import ChatBody, Items, Strict
from paceline.router.frontend.apis.shared.reading import complete_body
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.exchange import Exchange
from paceline.router.frontend.parsing import parse_object, set_field

_Body = ChatBody | CompletionBody | MessagesBody | ResponsesBody


class _Expected(Strict):
    token_ids: Items[int]
    system_fingerprint: str = ""
    api: Literal["messages", "responses"] | None = None


def _read(data: bytes) -> tuple[_Expected, _Body]:
    fields = parse_object("the body", data)
    expected = _Expected.from_fields(
        {name: fields.pop(name, None) for name in _Expected.model_fields}
    )
    if expected.api == "messages":  # Such a body cannot be told from a chat.
        return expected, MessagesBody.from_fields(fields)
    if expected.api == "responses" or fields.get("input"):
        return expected, ResponsesBody.from_fields(fields)
    return expected, (ChatBody if fields.get("messages") else CompletionBody).from_fields(fields)


async def _recast(engine: Engine, exchange: Exchange, body: _Body) -> ChatBody | CompletionBody:
    """Turns the body into a chat or a completion, as each API's own route does."""
    size = len(exchange.body)
    if isinstance(body, MessagesBody):
        can_think = engine.model.HasField("thinking")
        return await engine.off_loop(partial(messages.as_chat, body, can_think), size)
    if isinstance(body, ResponsesBody):
        chat = await engine.off_loop(lambda: responses.as_chat(body, Toolbox(body)), size)
        return await fitted(chat, engine, exchange) if body.truncation == "auto" else chat
    return body


async def answer(engine: Engine, exchange: Exchange) -> None:
    size = len(exchange.body)
    expected, given = await engine.off_loop(lambda: _read(exchange.body), size)
    complete_body(engine, given, exchange)
    body = await _recast(engine, exchange, given)

    def translate() -> VerifyRequest:
        if isinstance(body, ChatBody):
            asked = [translation.chat_request(body)]
        else:
            asked = completion_requests(body, engine.validator)
        if body.max_tokens == 0:
            raise InvalidRequest("with max_tokens 0 there is no reply to verify", "max_tokens")
        if len(asked) > 1:
            raise InvalidRequest("token_ids are of one reply, so give one prompt", "prompt")
        request = VerifyRequest(request=asked[0], system_fingerprint=expected.system_fingerprint)
        set_field(request, "token_ids", expected.token_ids)
        return request

    request = await engine.off_loop(translate, size)
    found = await engine.verify(exchange.caller, request)
    await exchange.answer(
        {
            "verified": found.verified,
            "first_mismatch": None if found.verified else found.first_mismatch,
            "system_fingerprint": found.system_fingerprint,
        }
    )
