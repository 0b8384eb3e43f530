"""What the replies of the HTTP APIs share: some fields, a limit on their size, and their JSON."""

from collections.abc import Sequence
from types import GeneratorType
from typing import Any

import pydantic_core
from msgspec import Raw
from msgspec.json import encode

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import Sampled
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta
from paceline.router.request import token_bytes

Json = dict[str, Any]

_ITEMS_AT_A_TIME = 128


def weight_changes(delta: Delta) -> Json:
    """Returns the field if the weights changed during the reply."""
    changes = [
        {"token_index": each.token_index, "system_fingerprint": each.system_fingerprint}
        for each in delta.weight_changes
    ]
    return {"weight_changes": changes} if changes else {}


def template_date(generation: Generation) -> Json:
    """Returns the field if the prompt's template reads the date."""
    day = generation.request.template_date
    return {"template_date": day} if day else {}


def passed_on(value: Any) -> Raw:
    """Encodes what a client or a model wrote. msgspec would respell its largest numbers."""
    return Raw(pydantic_core.to_json(value))


def prompt_bytes(body: Sampled, generation: Generation) -> int:
    """Counts what the reply repeats of its prompt, as --max-unread-bytes counts tokens."""
    options = generation.request.options
    scores = options.prompt_logprobs if options.HasField("prompt_logprobs") else None
    copies = body.prompt_copies(len(generation.replies))
    return len(generation.request.prompt) * copies * token_bytes(scores)


def reply_bytes(body: Sampled, generations: Sequence[Generation]) -> int:
    """Estimates a whole reply's size, which chooses the thread that renders it."""
    made = sum(reply.length * reply.token_bytes for each in generations for reply in each.replies)
    for reply in (reply for each in generations for reply in each.replies):
        made += (len(reply.request.prompt) + reply.length) * reply.routed_expert_bytes
    return made + sum(prompt_bytes(body, each) for each in generations)


def check_repeats(body: Sampled, generations: Sequence[Generation], most: int) -> None:
    """Refuses to repeat too much of a list of prompts, which the validator sees one at a time."""
    replies = (reply for each in generations for reply in each.replies)
    experts = sum(len(reply.request.prompt) * reply.routed_expert_bytes for reply in replies)
    if (size := experts + sum(prompt_bytes(body, each) for each in generations)) > most:
        raise InvalidRequest(
            f"the reply would repeat {size} bytes of the prompts, over --max-unread-bytes"
        )


def to_long_json(value: Any) -> bytes:
    """An encoder holds the interpreter until it is done, so a long reply takes many calls.

    A generator is a list of long items, such as choices, of which only one is built at a time.
    """
    return encode(_with_long_lists_encoded(value))


def _with_long_lists_encoded(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _with_long_lists_encoded(each) for key, each in value.items()}
    if kind is GeneratorType:
        return [Raw(to_long_json(each)) for each in value]
    if kind is not list or len(value) <= _ITEMS_AT_A_TIME:
        return value
    starts = range(0, len(value), _ITEMS_AT_A_TIME)
    pieces = (encode(value[at : at + _ITEMS_AT_A_TIME])[1:-1] for at in starts)
    return Raw(b"[%b]" % b",".join(pieces))
