"""/v1/verify: the body of a request to any of the APIs, with the tokens of its reply."""

from functools import partial
from typing import Literal

from paceline.proto.inference_pb2 import VerifyRequest
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.anthropic import translation as messages
from paceline.router.frontend.apis.anthropic.bodies import MessagesBody
from paceline.router.frontend.apis.responses import translation as responses
from paceline.router.frontend.apis.responses.bodies import ResponsesBody
from paceline.router.frontend.apis.responses.tools import Toolbox
from paceline.router.frontend.apis.responses.translation import fitted
from paceline.router.frontend.apis.shared import translation
from paceline.router.frontend.apis.shared.bodies import ChatBody, CompletionBody, Items, Strict
from paceline.router.frontend.apis.shared.reading import complete_body
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.exchange import Exchange
from paceline.router.frontend.parsing import parse_object, set_field
from paceline.router.frontend.verification import verify

_Body = ChatBody | CompletionBody | MessagesBody | ResponsesBody


class _Claim(Strict):
    token_ids: Items[int]
    system_fingerprint: str = ""
    api: Literal["messages", "responses"] | None = None


def _read(data: bytes) -> tuple[_Claim, _Body]:
    fields = parse_object("the body", data)
    claim = _Claim.from_fields({name: fields.pop(name, None) for name in _Claim.model_fields})
    if claim.api == "messages":  # which cannot be told from a chat
        return claim, MessagesBody.from_fields(fields)
    if claim.api == "responses" or fields.get("input"):
        return claim, ResponsesBody.from_fields(fields)
    return claim, (ChatBody if fields.get("messages") else CompletionBody).from_fields(fields)


async def _recast(engine: Engine, exchange: Exchange, body: _Body) -> ChatBody | CompletionBody:
    """As each API's own route does."""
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
    claim, given = await engine.off_loop(lambda: _read(exchange.body), size)
    complete_body(engine, given, exchange)
    body = await _recast(engine, exchange, given)

    def translate() -> VerifyRequest:
        if isinstance(body, ChatBody):
            asked = [translation.chat_request(body)]
        else:
            asked = translation.completion_requests(body, engine.validator)
        if body.max_tokens == 0:
            raise InvalidRequest("with max_tokens 0 there is no reply to verify", "max_tokens")
        if len(asked) > 1:
            raise InvalidRequest("token_ids are of one reply, so give one prompt", "prompt")
        request = VerifyRequest(request=asked[0], system_fingerprint=claim.system_fingerprint)
        set_field(request, "token_ids", claim.token_ids)
        return request

    request = await engine.off_loop(translate, size)
    found = await verify(engine, exchange.caller, request)
    await exchange.answer(
        {
            "verified": found.verified,
            "first_mismatch": None if found.verified else found.first_mismatch,
            "system_fingerprint": found.system_fingerprint,
        }
    )
