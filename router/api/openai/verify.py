"""/v1/verify: the body of a chat or a completion, with the tokens of its reply."""

from paceline.proto.inference_pb2 import VerifyRequest
from paceline.router.api.fields import set_field
from paceline.router.api.http_exchange import Exchange
from paceline.router.api.openai import translation
from paceline.router.api.openai.bodies import ChatBody, CompletionBody, Items, Named
from paceline.router.api.openai.reading import complete_body
from paceline.router.core.errors import InvalidRequest
from paceline.router.core.json_input import parse_object
from paceline.router.engine.engine import Engine
from paceline.router.engine.verification import verify


class _Claim(Named):
    token_ids: Items[int]
    system_fingerprint: str = ""


class _OfChat(ChatBody, _Claim):
    pass


class _OfCompletion(CompletionBody, _Claim):
    pass


def _read(body: bytes) -> _OfChat | _OfCompletion:
    fields = parse_object("the body", body)
    return (_OfChat if fields.get("messages") else _OfCompletion).from_fields(fields)


async def answer(engine: Engine, exchange: Exchange) -> None:
    size = len(exchange.body)
    body = await engine.off_loop(lambda: _read(exchange.body), size)
    complete_body(engine, body, exchange)

    def translate() -> VerifyRequest:
        if isinstance(body, _OfChat):
            asked = [translation.chat_request(body)]
        else:
            asked = translation.completion_requests(body, engine.validator)
        if body.max_tokens == 0:
            raise InvalidRequest("with max_tokens 0 there is no reply to verify", "max_tokens")
        if len(asked) > 1:
            raise InvalidRequest("token_ids are of one reply, so give one prompt", "prompt")
        request = VerifyRequest(request=asked[0], system_fingerprint=body.system_fingerprint)
        set_field(request, "token_ids", body.token_ids)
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
