"""Anthropic's conventions over HTTP: either key header, its shape of error, and named events."""

from typing import Any

from starlette.datastructures import Headers

from paceline.router.api.access import bearer_key
from paceline.router.api.http_exchange import HttpError
from paceline.router.api.turns.writer import as_named_events
from paceline.router.core.errors import ContextOverflow

MESSAGES_PATH = "/v1/messages"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    431: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicFraming:
    wrong_key = (
        "the API key is missing or wrong; send it as 'x-api-key: KEY' or "
        "'Authorization: Bearer KEY', which is read first"
    )

    def key_in(self, headers: Headers) -> str:
        """With a token for this server, Claude Code may still send a key that is Anthropic's."""
        return bearer_key(headers.get("authorization", "")) or headers.get("x-api-key", "")

    def error_body(self, error: HttpError) -> Any:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": _message(error)}}

    def error_events(self, error: HttpError) -> bytes:
        return as_named_events([self.error_body(error)])


def _message(error: HttpError) -> str:
    """Clients match Anthropic's words for an overflow, and some read the numbers in them."""
    if not isinstance(overflow := error.cause, ContextOverflow):
        return error.message
    if overflow.tokens is None:
        return f"prompt is too long. {error.message}"
    counts = f"{overflow.tokens} tokens > {overflow.most_tokens} maximum"
    return f"prompt is too long: {counts}. {error.message}"
