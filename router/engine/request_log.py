"""One log line for each request. It holds no text of the client's but a well-formed id."""

import logging
import re
import uuid
from collections.abc import Sequence

from paceline.router.core.errors import RequestError
from paceline.router.output.generation import Generation

logger = logging.getLogger(__name__)

_CLIENT_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def request_id(given: str) -> str:
    return given if _CLIENT_ID.fullmatch(given) else uuid.uuid4().hex


def log_request(
    identifier: str, generations: Sequence[Generation], refusal: RequestError | None, seconds: float
) -> None:
    settled = generations and all(each.settled for each in generations)
    outcome = "finished" if settled else "cancelled"
    # An error's message may quote the request, so only its kind is logged.
    if error := refusal or next((each.error for each in generations if each.error), None):
        outcome = re.sub("(?<=[a-z])(?=[A-Z])", "_", type(error).__name__).lower()
    fields = {
        "request_id": identifier,
        "outcome": outcome,
        "prompt_tokens": sum(len(each.request.prompt) for each in generations),
        "completion_tokens": sum(reply.length for each in generations for reply in each.replies),
        "seconds": round(seconds, 3),
    }
    logger.info("request ended", extra=fields)
