"""The lines of OpenAI's batch format, in and out.

Invariant: an output line depends only on its input line, its place, and the run's fingerprint and
date.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from paceline.cluster.cli.text_input import FileLine
from paceline.router.errors import InvalidRequest, TooLarge
from paceline.router.frontend.parsing import parse_object
from paceline.router.frontend.ports import MAX_BODY_BYTES

ID_PREFIX = "batch_req_"
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
TURN_ROUTES = "/v1/responses", "/v1/messages"
SAMPLED_ROUTES = CHAT, COMPLETE, *TURN_ROUTES
_SPEECH_ROUTE = "/v1/audio/speech"
_NOT_A_NUMBER = re.compile(r"[:,[]\s*(NaN|-?Infinity)\s*[,\]}]")
_MOST_BODY_BYTES = MAX_BODY_BYTES - (16 << 10)  # which leaves room for the seeds and the date


@dataclass(frozen=True)
class Line:
    """One input line, which is a request to send unless it has a `refusal`."""

    id: str
    number: int = 0  # in its file
    custom_id: Any = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    template_date: str = ""  # the batch's, if it has been put in the body
    refusal: InvalidRequest | None = None

    @property
    def opening(self) -> bytes:
        """Its output line starts with these bytes."""
        return to_json({"id": self.id})[:-1]

    def answered(self, status: int, body: dict[str, Any]) -> bytes:
        if self.template_date:  # a count of tokens does not say, and a later run must know
            body.setdefault("template_date", self.template_date)
        response = {"status_code": status, "request_id": self.id, "body": _repeatable(body)}
        return self._output(response, None)

    def failed(self, code: str, message: str, status: int | None = None) -> bytes:
        """Makes the output line of an error, which has a `status` if the server saw the request."""
        response = {"status_code": status, "request_id": self.id, "body": None}
        return self._output(response if status else None, {"code": code, "message": message})

    def _output(self, response: Any, error: Any) -> bytes:
        fields = {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}
        # Escaped, as some readers also end a line at U+2028 and the like.
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


class IdParts(NamedTuple):
    fingerprint: str  # of the run
    digest: str  # of the input line and its place


def parts_of(line_id: str) -> IdParts:
    fingerprint, _, digest = line_id.removeprefix(ID_PREFIX).partition("_")
    return IdParts(fingerprint, digest)


def read_lines(texts: Iterable[FileLine], fingerprint: str) -> Iterator[Line]:
    for place, given in enumerate(texts):
        digest = sha256(f"{place} {given.text}".encode(errors="surrogatepass")).hexdigest()
        line = Line(f"{ID_PREFIX}{fingerprint}_{digest[:20]}", given.number)
        fields: dict[str, Any] = {}
        try:
            line = _with_request(line, fields := _parse(given.text))
        except InvalidRequest as error:
            if (custom_id := fields.get("custom_id")) is None:
                custom_id = _custom_id(given.text)
            refusal = type(error)(f"line {given.number}: {error}")
            line = replace(line, custom_id=custom_id, refusal=refusal)
        yield line


def encoded(body: dict[str, Any]) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")


def _parse(text: str) -> dict[str, Any]:
    try:
        return parse_object("it", text.encode())
    except UnicodeEncodeError:
        raise InvalidRequest("it has bytes that are not text; save it as UTF-8") from None
    except InvalidRequest as error:
        cause = str(error).replace("line 1 column", "column")  # to the parser, each is the first
        if _NOT_A_NUMBER.search(text):
            cause += "; JSON has no NaN or Infinity"
        raise type(error)(cause) from None


def _with_request(line: Line, fields: dict[str, Any]) -> Line:
    custom_id, url, body = map(fields.get, ("custom_id", "url", "body"))
    if not isinstance(custom_id, str):
        raise InvalidRequest("custom_id must be a string")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise InvalidRequest("method must be POST")
    if not (isinstance(url, str) and _is_path(url)):
        raise InvalidRequest(f"url must be a path, such as {CHAT}")
    if url == _SPEECH_ROUTE:
        raise InvalidRequest(f"{url} gives audio, and a batch holds only JSON")
    if not isinstance(body, dict):
        raise InvalidRequest("body must be an object")
    if body.get("stream"):
        raise InvalidRequest("a batch cannot stream; leave out stream")
    if len(encoded(body)) > _MOST_BODY_BYTES:
        raise TooLarge(f"the body is over {_MOST_BODY_BYTES} bytes")
    return replace(line, custom_id=custom_id, url=url, body=body)


def _custom_id(text: str) -> str | None:
    """Salvages the id of a line that is cut short, or holds NaN as Python's own writer allows."""
    with suppress(ValueError, LookupError, TypeError):
        fields = from_json(text.encode(errors="replace"), allow_inf_nan=True, allow_partial=True)
        if isinstance(found := fields["custom_id"], str):
            return found
    return None


def _is_path(url: str) -> bool:
    first, *parts = url.split("/")
    is_plain = all(part.isascii() and part.replace("_", "").isalnum() for part in parts)
    return not first and bool(parts) and is_plain and len(url) < 200


def _repeatable(body: dict[str, Any]) -> dict[str, Any]:
    """Removes what tells when and how the work was done: the clock, the drafts and the cache."""
    body.pop("metrics", None)
    body |= {name: 0 for name in ("created", "created_at", "completed_at") if body.get(name)}
    usage = body.get("usage") or {}
    for name in "prompt_tokens_details", "input_tokens_details":
        with suppress(KeyError):
            usage[name]["cached_tokens"] = 0
    if cached := usage.get("cache_read_input_tokens"):  # which Anthropic counts apart
        usage |= {"input_tokens": usage["input_tokens"] + cached, "cache_read_input_tokens": 0}
    return body
