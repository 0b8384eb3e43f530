"""OpenAI's Responses API, without its stored state."""

from paceline.router.errors import ContextOverflow, RequestError
from paceline.router.frontend.apis.responses.bodies import ResponsesBody
from paceline.router.frontend.apis.responses.replies import ResponseWriter
from paceline.router.frontend.apis.responses.tools import Toolbox
from paceline.router.frontend.apis.responses.translation import as_chat, fitted
from paceline.router.frontend.apis.shared.bodies import ChatBody
from paceline.router.frontend.apis.shared.framing import OpenAiFraming
from paceline.router.frontend.apis.shared.reading import read_body
from paceline.router.frontend.apis.shared.turns import serve_turn
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.exchange import Exchange, Handler, HttpError


class ResponsesApi:
    """A failing stream is ended here and not by the framing, as its last events hold its state."""

    framing = OpenAiFraming()

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def routes(self) -> list[tuple[str, str, Handler]]:
        return [("POST", "/v1/responses", self._respond)]

    async def _respond(self, exchange: Exchange) -> None:
        engine = self._engine
        body = await read_body(engine, ResponsesBody, exchange)

        def prepare() -> tuple[ChatBody, ResponseWriter]:
            toolbox = Toolbox(body)
            chat, tokenizer = as_chat(body, toolbox), engine.validator.tokenizer
            return chat, ResponseWriter(body, toolbox, tokenizer, exchange.id, engine.model.name)

        chat, writer = await engine.off_loop.unless_small(prepare, len(exchange.body))
        try:
            if body.truncation == "auto":
                chat = await fitted(chat, engine, exchange)
            await serve_turn(engine, exchange, chat, writer)
        except RequestError as error:
            started = writer.generation is not None
            # Codex knows an overflow only as a failed response.
            if not (body.stream and (started or isinstance(error, ContextOverflow))):
                raise
            if not started:
                await exchange.stream(writer.spell(writer.first_events()))
            await exchange.end(writer.spell(writer.failure_events(HttpError.of(error))))
