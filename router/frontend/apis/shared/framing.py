"""OpenAI's conventions over HTTP, which every API but Anthropic's follows.

They are a bearer key, its shape of error, and events that have no name.
"""

from typing import Any

import msgspec
from starlette.datastructures import Headers

from paceline.router.frontend.http.exchange import HttpError
from paceline.router.frontend.ports import WRONG_BEARER_KEY, bearer_key

DONE = b"data: [DONE]\n\n"


def as_events(events: list[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(event) for event in events])


class OpenAiFraming:
    wrong_key = WRONG_BEARER_KEY

    def key_in(self, headers: Headers) -> str:
        return bearer_key(headers.get("authorization", ""))

    def error_body(self, error: HttpError) -> Any:
        clients_fault = error.status < 500 and error.status != 429
        kind = "invalid_request_error" if clients_fault else "server_error"
        fields = {"message": error.message, "type": kind, "param": error.field, "code": error.code}
        return {"error": fields}

    def error_events(self, error: HttpError) -> bytes:
        return as_events([self.error_body(error)]) + DONE
