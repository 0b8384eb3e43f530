"""From an exchange to its body, with what the server and a gateway add to it."""

from typing import TypeVar

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import ChatBody, Named, Sampling
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.exchange import Exchange

B = TypeVar("B", bound=Named)


async def read_body(engine: Engine, kind: type[B], exchange: Exchange) -> B:
    body = await engine.off_loop.unless_small(lambda: kind.read(exchange.body), len(exchange.body))
    complete_body(engine, body, exchange)
    return body


def complete_body(engine: Engine, body: Named, exchange: Exchange) -> None:
    engine.check_model(body.model)
    if isinstance(body, Sampling) and (header := exchange.headers.get("x-vllm-priority")):
        body.priority = _priority(header)  # from a gateway, so it wins
    if isinstance(body, ChatBody) and engine.model.HasField("thinking"):
        body.take_thinking_budget()


def _priority(header: str) -> int:
    try:
        return int(header)
    except ValueError:
        raise InvalidRequest("X-Vllm-Priority must be an integer", "priority") from None
