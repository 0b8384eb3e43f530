"""What the replies of the HTTP APIs share: some fields, a limit on their size, and their JSON."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import pydantic_core
from msgspec.json import encode as to_json

from paceline.proto.inference_pb2 import Logprobs
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import Sampled
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta
from paceline.router.request import token_bytes

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_ITEMS_AT_A_TIME = 128


class Scored(msgspec.Struct, gc=False):
    """A token and its logprob. A reply has up to 21 for each token, and dicts would be too slow."""

    token: str
    logprob: float
    bytes: tuple[int, ...]


class Picked(Scored, gc=False):
    top_logprobs: list[Scored]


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


def passed_on(value: Any) -> msgspec.Raw:
    """Encodes what a client or a model wrote. msgspec would respell its largest numbers."""
    return msgspec.Raw(pydantic_core.to_json(value))


def best_logprobs(entry: Logprobs, count: int | None = None) -> list[float]:
    """Returns the logprobs of the best tokens, as JSON can hold them."""
    logprobs = entry.top_logprobs[:count]
    if logprobs and logprobs[-1] < LOWEST_LOGPROB:
        return [max(each, LOWEST_LOGPROB) for each in logprobs]
    return logprobs


def chat_logprobs(
    entries: Iterable[Logprobs], tokenizer: Tokenizer, spell: Callable[[int], str]
) -> list[Picked]:
    """Spells logprobs in the shape that chats and Responses share."""
    picks, byte_values = [], tokenizer.byte_values
    for entry in entries:
        token, ids = entry.token_id, entry.top_ids[:]  # A list is far quicker to walk.
        best = list(map(Scored, map(spell, ids), best_logprobs(entry), map(byte_values, ids)))
        logprob = max(entry.logprob, LOWEST_LOGPROB)
        picks.append(Picked(spell(token), logprob, byte_values(token), best))
    return picks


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
    """`to_json` holds the interpreter until it is done, so a long reply takes many calls.

    An iterator is a list of long items, such as choices, of which only one is built at a time.
    """
    if isinstance(value, dict):
        members = (b"%b:%b" % (to_json(key), to_long_json(each)) for key, each in value.items())
        return b"{%b}" % b",".join(members)
    if isinstance(value, Iterator):
        return b"[%b]" % b",".join(map(to_long_json, value))
    if not isinstance(value, list):
        return to_json(value)
    starts = range(0, len(value), _ITEMS_AT_A_TIME)
    return b"[%b]" % b",".join(to_json(value[at : at + _ITEMS_AT_A_TIME])[1:-1] for at in starts)
