"""The lines of OpenAI's batch format, in and out.

Invariant: an output line depends only on its input line, its place and the run's fingerprint.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from paceline.router.api.access import MAX_REQUEST_BYTES
from paceline.router.core.errors import InvalidRequest, TooLarge
from paceline.router.core.json_input import parse_object
from paceline.router.core.request import SEED_BITS

ID_PREFIX = "batch_req_"
_SAMPLED_ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
_SPEECH_ROUTE = "/v1/audio/speech"


@dataclass
class Line:
    """A request to send, unless it has a `refusal`."""

    id: str
    custom_id: Any = None
    url: str = ""
    body: bytes = b""
    refusal: InvalidRequest | None = None

    @property
    def opening(self) -> bytes:
        """How its output line starts."""
        return to_json({"id": self.id})[:-1]

    def answered(self, status: int, body: dict[str, Any]) -> bytes:
        response = {"status_code": status, "request_id": self.id, "body": _repeatable(body)}
        return self._output(response, None)

    def failed(self, code: str, message: str, status: int | None = None) -> bytes:
        """It has a `status` if the server saw it."""
        response = {"status_code": status, "request_id": self.id, "body": None}
        return self._output(response if status else None, {"code": code, "message": message})

    def _output(self, response: Any, error: Any) -> bytes:
        fields = {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}
        # Escaped, as some readers also end a line at U+2028 and the like.
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def read_lines(texts: Iterable[str], fingerprint: str, seed: int | None) -> Iterator[Line]:
    for place, text in enumerate(texts):
        digest = sha256(f"{place} {text}".encode(errors="surrogatepass")).hexdigest()
        line = Line(f"{ID_PREFIX}{fingerprint}_{digest[:20]}")
        try:
            _fill(line, text, seed)
        except InvalidRequest as error:
            line.refusal = error
        yield line


def _fill(line: Line, text: str, seed: int | None) -> None:
    try:
        fields = parse_object("the line", text.encode())
    except UnicodeEncodeError:
        raise InvalidRequest("the line has bytes that are not text; save it as UTF-8") from None
    line.custom_id, url, body = map(fields.get, ("custom_id", "url", "body"))
    if not isinstance(line.custom_id, str):
        raise InvalidRequest("custom_id must be a string")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise InvalidRequest("method must be POST")
    if not (isinstance(url, str) and _is_path(url)):
        raise InvalidRequest(f"url must be a path, such as {_SAMPLED_ROUTES[0]}")
    if url == _SPEECH_ROUTE:
        raise InvalidRequest(f"{url} gives audio, and a batch holds only JSON")
    if not isinstance(body, dict):
        raise InvalidRequest("body must be an object")
    if body.get("stream"):
        raise InvalidRequest("a batch cannot stream; leave out stream")
    if url in _SAMPLED_ROUTES and body.get("seed") is None:
        # Not from its place, so that a file can be split or sorted.
        content = [seed or 0, line.custom_id, url, body | {"seed": None}]
        digest = sha256(json.dumps(content, sort_keys=True).encode()).digest()
        body["seed"] = int.from_bytes(digest) % 2**SEED_BITS
    line.url, line.body = (
        url,
        json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace"),
    )
    if len(line.body) > MAX_REQUEST_BYTES:
        raise TooLarge(f"the body is over {MAX_REQUEST_BYTES} bytes")


def _is_path(url: str) -> bool:
    first, *parts = url.split("/")
    is_plain = all(part.isascii() and part.replace("_", "").isalnum() for part in parts)
    return not first and bool(parts) and is_plain and len(url) < 200


def _repeatable(body: dict[str, Any]) -> dict[str, Any]:
    """Without what tells when and how the work was done: the clock, the drafts and the cache."""
    body.pop("metrics", None)
    body |= {name: 0 for name in ("created", "created_at", "completed_at") if body.get(name)}
    usage = body.get("usage") or {}
    for name in "prompt_tokens_details", "input_tokens_details":
        with suppress(KeyError):
            usage[name]["cached_tokens"] = 0
    if cached := usage.get("cache_read_input_tokens"):  # which Anthropic counts apart
        usage |= {"input_tokens": usage["input_tokens"] + cached, "cache_read_input_tokens": 0}
    return body
