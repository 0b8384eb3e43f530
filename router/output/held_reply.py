"""The limit on what is held until a request ends: an unstreamed reply, and routed experts.

Invariant: it is applied before the first token, so no reply is computed and then dropped.
"""

from paceline.proto.protocol.routes import row_bytes
from paceline.router.core.errors import InvalidRequest
from paceline.router.core.request import token_bytes
from paceline.router.input.text_request import TextRequest

MAX_HELD_REPLY_BYTES = 256 << 20


def fit_held_reply(request: TextRequest, most_bytes: int, *, whole: bool, may_lower: bool) -> None:
    """`most_bytes` is for each choice. A `max_tokens` that the client left open is lowered."""
    options = request.options
    each = row_bytes(request.routes) if request.routes else 0
    if whole:
        each += token_bytes(options.logprobs if options.HasField("logprobs") else None)
    if options.max_tokens * each <= most_bytes:
        return
    most = most_bytes // each
    if not may_lower or most < options.min_tokens:
        advice = "lower it or n" if request.routes else "lower it or n, or stream the reply"
        raise InvalidRequest(
            f"max_tokens is {options.max_tokens}, but only {most} tokens of each choice can be "
            f"held until the reply ends; {advice}",
            "max_tokens",
        )
    options.max_tokens = most
