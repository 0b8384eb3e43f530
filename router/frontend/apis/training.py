"""The routes of --enable-training-routes, in vLLM's and SGLang's shapes."""

from typing import Literal, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from paceline.router.client import PauseMode
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import Strict
from paceline.router.frontend.apis.shared.framing import OpenAiFraming
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.http.exchange import Exchange, Handler

_MOST_CHARACTERS = 4096

T = TypeVar("T")


class _Update(Strict):
    model_path: str = Field(min_length=1, max_length=_MOST_CHARACTERS)
    weight_version: str | None = Field(None, max_length=_MOST_CHARACTERS)
    flush_cache: Literal[True] = True
    abort_all_requests: Literal[False] = False


class _ReloadArguments(Strict):
    weights_path: str = Field("", max_length=_MOST_CHARACTERS)


class _Rpc(Strict):
    method: Literal["reload_weights"]
    kwargs: _ReloadArguments = _ReloadArguments(weights_path="")


class TrainingApi:
    """Lets a trainer pause the server, reset its caches and reload its weights."""

    framing = OpenAiFraming()

    def __init__(self, engine: Engine) -> None:
        self._engine, self._core = engine, engine.core

    def routes(self) -> list[tuple[str, str, Handler]]:
        return [
            ("POST", "/pause", self._pause),
            ("POST", "/resume", self._resume),
            ("GET", "/is_paused", self._is_paused),
            ("POST", "/reset_prefix_cache", self._reset_prefix_cache),
            ("POST", "/update_weights_from_disk", self._update_weights),
            ("GET", "/get_weight_version", self._weight_version),
            ("POST", "/collective_rpc", self._collective_rpc),
        ]

    async def _pause(self, exchange: Exchange) -> None:
        waits = _parameter(
            exchange, "wait_for_inflight_requests", False
        )  # Older vLLM spells it so.
        mode = _parameter(exchange, "mode", PauseMode.WAIT if waits else PauseMode.ABORT)
        await self._core.pause(mode, clear_cache=_parameter(exchange, "clear_cache", True))
        await exchange.answer({"status": "paused"})

    async def _resume(self, exchange: Exchange) -> None:
        await self._core.resume()
        await exchange.answer({"status": "resumed"})

    async def _is_paused(self, exchange: Exchange) -> None:
        await self._core.refresh()
        await exchange.answer({"is_paused": self._core.is_paused})

    async def _reset_prefix_cache(self, exchange: Exchange) -> None:
        forced = _parameter(exchange, "reset_running_requests", False)
        await exchange.answer({"success": await self._core.reset_caches(even_if_running=forced)})

    async def _update_weights(self, exchange: Exchange) -> None:
        body = await self._engine.off_loop(lambda: _Update.read(exchange.body), len(exchange.body))
        outcome = await self._core.reload(body.model_path, body.weight_version)
        answer = {
            "success": outcome.success,
            "message": outcome.message,
            "system_fingerprint": self._core.fingerprint,
            "weight_version": self._core.weight_version,
        }
        await exchange.answer(answer, 200 if outcome.success else 400)

    async def _weight_version(self, exchange: Exchange) -> None:
        await self._core.refresh()
        await exchange.answer({"weight_version": self._core.weight_version})

    async def _collective_rpc(self, exchange: Exchange) -> None:
        body = await self._engine.off_loop(lambda: _Rpc.read(exchange.body), len(exchange.body))
        outcome = await self._core.reload(body.kwargs.weights_path, None)
        if not outcome.success:
            raise InvalidRequest(outcome.message)
        await exchange.answer({"results": [None] * self._engine.limits.ranks})


def _parameter(exchange: Exchange, name: str, default: T) -> T:
    try:
        return TypeAdapter(type(default)).validate_python(exchange.query.get(name, default))
    except ValidationError as error:
        raise InvalidRequest(f"{name}: {error.errors()[0]['msg']}", name) from None
