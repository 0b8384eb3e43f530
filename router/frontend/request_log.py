"""Logs a line for the model, and one for each request. None holds text of a prompt or a reply."""

import logging
import re
import time
import uuid
from collections.abc import Sequence

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import FinishReason
from paceline.router.errors import InvalidRequest, RequestError
from paceline.router.frontend.output.generation import Generation
from paceline.router.updates import Times

logger = logging.getLogger(__name__)

_CLIENT_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_QUOTATION = re.compile(r"""(?<!\w)(['"])(.*\1|.*)""", re.DOTALL)
_LONGEST_REASON = 300

Fields = dict[str, object]


def request_id(given: str) -> str:
    return given if _CLIENT_ID.fullmatch(given) else uuid.uuid4().hex


def log_model(model: Model, build: dict[str, str]) -> None:
    logger.info("model", extra={"model": model.name, "source": model.source, **build})


def log_request(
    identifier: str, arrived: float, generations: Sequence[Generation], refusal: RequestError | None
) -> None:
    now, replies = time.monotonic(), [reply for each in generations for reply in each.replies]
    settled = generations and all(each.settled for each in generations)
    fields: Fields = {"request_id": identifier, "outcome": "finished" if settled else "cancelled"}
    if error := refusal or next((each.error for each in generations if each.error), None):
        fields |= _why(error)
    fields["prompt_tokens"] = sum(len(each.request.prompt) for each in generations)
    fields["completion_tokens"] = sum(reply.length for reply in replies)
    fields["seconds"] = round(now - arrived, 3)
    if generations:
        fields |= _how(generations, now)
    if ends := {FinishReason.Name(each.finish_reason) for each in replies if each.finish_reason}:
        fields["finish_reason"] = "+".join(sorted(ends)).replace("FINISH_REASON_", "").lower()
    logger.info("request ended", extra=fields)


def _why(error: RequestError) -> Fields:
    """A message may quote the request in quotation marks, or after a colon."""
    outcome = InvalidRequest.code if isinstance(error, InvalidRequest) else error.code
    reason = _QUOTATION.sub("...", str(error)).partition(": ")[0]
    return {"outcome": outcome, "code": error.code, "reason": reason[:_LONGEST_REASON]}


def _how(generations: Sequence[Generation], now: float) -> Fields:
    """Of several prompts, the slowest's times count. A wait that has not ended runs until `now`."""
    prompts = [each.statistics() for each in generations]
    choices = [choice for prompt in prompts for choice in prompt]
    firsts = [prompt[0].times for prompt in prompts]
    seconds = {
        "intake_seconds": firsts[0].queued - firsts[0].arrived,
        "queued_seconds": max((each.admitted or now) - each.queued for each in firsts),
        "paused_seconds": max(_paused(each.times, now) for each in choices),
    }
    if all(each.first_token for each in firsts):
        seconds["first_token_seconds"] = max(each.first_token - each.arrived for each in firsts)
    return {
        **{name: round(value, 3) for name, value in seconds.items()},
        "cached_tokens": sum(prompt[0].cached_tokens for prompt in prompts),
        "preemptions": sum(each.preemptions for each in choices),
        "seed": generations[0].request.options.seed,
    }


def _paused(times: Times, now: float) -> float:
    return times.paused + times.open_pause(now)
