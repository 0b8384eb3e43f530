"""OpenAI's Responses API, without its stored state."""

from paceline.router.api.http_exchange import Exchange, Handler, HttpError
from paceline.router.api.openai.bodies import ChatBody
from paceline.router.api.openai.framing import OpenAiFraming
from paceline.router.api.openai.reading import read_body
from paceline.router.api.responses.bodies import ResponsesBody
from paceline.router.api.responses.logprobs import TextLogprobs
from paceline.router.api.responses.replies import ResponseWriter
from paceline.router.api.responses.tools import Toolbox
from paceline.router.api.responses.translation import as_chat
from paceline.router.api.responses.truncation import fitted
from paceline.router.api.turns.serving import serve_turn
from paceline.router.core.errors import ContextOverflow, RequestError
from paceline.router.engine.engine import Engine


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
            logprobs = TextLogprobs(chat, tokenizer) if body.wants_logprobs else None
            return chat, ResponseWriter(body, toolbox, logprobs, exchange.id, engine.model.name)

        chat, writer = await engine.off_loop(prepare, len(exchange.body))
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
