"""Streams from any server with OpenAI's API, and needs none of our extensions."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from paceline.cluster.cli.bench.load import Progress
from paceline.cluster.cli.http_connections import Connections, ServerError, cause_of
from paceline.cluster.cli.text_input import BadInput
from paceline.cluster.client import Options, Prompt
from paceline.common.errors import in_one_line

_OUTPUT_KEYS = "content", "reasoning", "reasoning_content", "tool_calls"


class OpenAiServer:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def first_model(self) -> str:
        with self._connections.borrow() as http, self._plain_errors("models"):
            reply = await http.get("models")
            await _check(reply, "; --served-model-name skips this request")
            return str(reply.json()["data"][0]["id"])

    async def chunks(self, prompt: Prompt, fields: Mapping[str, Any]) -> AsyncIterator[Any]:
        """Streams a chat if the prompt is messages, and else a completion."""
        path, key = (
            ("chat/completions", "messages") if is_chat(prompt) else ("completions", "prompt")
        )
        body = {**fields, key: prompt, "stream": True, "stream_options": {"include_usage": True}}
        with self._connections.borrow() as http, self._plain_errors(path):
            async with http.stream("POST", path, json=body) as reply:
                await _check(reply)
                if "text/event-stream" not in reply.headers.get("content-type", ""):
                    raise ServerError(f"{reply.url} does not stream")
                async for data in _event_data(reply):
                    if (chunk := json.loads(data)).get("error"):
                        raise ServerError(f"{reply.url} failed in mid-stream: {cause_of(data)}")
                    yield chunk

    def sender(self, fields: Mapping[str, Any]) -> Callable[[Prompt], AsyncIterator[Progress]]:
        """Chunks give the times, and `usage` the counts, as a chunk may hold several tokens."""

        async def send(prompt: Prompt) -> AsyncIterator[Progress]:
            timed, totals = 0, None
            with self._plain_errors("completions"):
                async for chunk in self.chunks(prompt, fields):
                    totals = chunk if chunk.get("usage") else totals
                    if any(_has_output(choice, not timed) for choice in chunk.get("choices") or ()):
                        timed += 1
                        yield Progress(1)
                if not (timed and totals):
                    lack = "usage, so its tokens cannot be counted" if timed else "reply"
                    raise ServerError(f"{self._connections.url} ended a stream with no {lack}")
                drafts = (totals.get("metrics") or {}).get("speculative_decoding") or {}
                yield Progress(
                    0,
                    totals["usage"]["prompt_tokens"],
                    drafts.get("num_draft_tokens", 0),
                    drafts.get("num_accepted_draft_tokens", 0),
                    uncounted_tokens=totals["usage"]["completion_tokens"] - timed,
                )

        return send

    @contextmanager
    def _plain_errors(self, path: str) -> Iterator[None]:
        url = f"{self._connections.url}/{path}"
        try:
            yield
        except httpx.HTTPError as error:
            raise ServerError(f"no answer from {url}: {in_one_line(error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError(f"{url} does not answer as OpenAI's API does: {error!r}") from None


def fields_of(options: Options) -> dict[str, Any]:
    """Spells the options of `paceline bench` for HTTP. All but `ignore_eos` are OpenAI's own."""
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if not fields.get("ignore_eos"):
        fields.pop("ignore_eos", None)
    if schema := fields.pop("json_schema", None):
        try:
            described = {"name": "reply", "schema": json.loads(schema)}
        except ValueError as error:
            raise BadInput(f"--json-schema is not JSON: {error}") from None
        fields["response_format"] = {"type": "json_schema", "json_schema": described}
    return fields


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt[0], Mapping)


async def _event_data(reply: httpx.Response) -> AsyncIterator[bytes]:
    # Not aiter_lines, which also splits at characters that JSON strings may hold.
    unfinished = b""
    async for piece in reply.aiter_bytes():
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield data


def output_of(choice: Mapping[str, Any]) -> str:
    """Returns a chunk's text, reasoning and arguments, run together."""
    delta = choice.get("delta") or {}
    calls = (each.get("function") or {} for each in delta.get("tool_calls") or ())
    parts = choice.get("text"), delta.get("reasoning") or delta.get("reasoning_content")
    texts = *parts, delta.get("content"), *(each.get("arguments") for each in calls)
    return "".join(filter(None, texts))


def _has_output(choice: Mapping[str, Any], is_first: bool) -> bool:
    """A reply with no text at all is timed by its end."""
    delta = choice.get("delta") or {}
    has_text = choice.get("text") or any(map(delta.get, _OUTPUT_KEYS))
    return bool(has_text or (is_first and choice.get("finish_reason")))


async def _check(reply: httpx.Response, advice: str = "") -> None:
    if not reply.is_success:
        status, cause = reply.status_code, cause_of(await reply.aread())
        advice = "; see --api-key" if status in (401, 403) else advice
        raise ServerError(f"{reply.url} answered {status}: {cause}{advice}", status)
