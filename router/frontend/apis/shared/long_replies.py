"""How large a reply's JSON will be, and how to write it without holding up the event loop.

How large a reply's JSON will be, to refuse an excess and to choose who renders the rest.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.shared.bodies import CompletionBody, Sampled
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.output.generation import Generation
from paceline.router.request import token_bytes


def text_bytes(tokens: Sequence[int], tokenizer: Tokenizer) -> int:
    return sum(len(tokenizer.bytes_of(token)) * count for token, count in Counter(tokens).items())


def repeats_prompt(body: Sampled) -> bool:
    echoes = isinstance(body, CompletionBody) and body.echo
    return echoes or body.prompt_logprobs is not None or body.return_token_ids


def prompt_bytes(body: Sampled, generation: Generation) -> int:
    """What the reply repeats of its prompt, counted as --max-unread-bytes counts tokens."""
    options = generation.request.options
    scores = options.prompt_logprobs if options.HasField("prompt_logprobs") else None
    copies = len(generation.replies) if isinstance(body, CompletionBody) else 1
    size = len(generation.request.prompt) * copies * token_bytes(scores)
    return size if repeats_prompt(body) else 0


def reply_bytes(body: Sampled, generations: Sequence[Generation]) -> int:
    made = sum(reply.length * reply.token_bytes for each in generations for reply in each.replies)
    for reply in (reply for each in generations for reply in each.replies):
        made += (len(reply.request.prompt) + reply.length) * reply.routed_expert_bytes
    return made + sum(prompt_bytes(body, each) for each in generations)


def check_repeats(body: Sampled, generations: Sequence[Generation], most: int) -> None:
    """The validator sees one prompt at a time, and a list's reply has them all."""
    replies = (reply for each in generations for reply in each.replies)
    routes = sum(len(reply.request.prompt) * reply.routed_expert_bytes for reply in replies)
    if (size := routes + sum(prompt_bytes(body, each) for each in generations)) > most:
        raise InvalidRequest(
            f"the reply would repeat {size} bytes of the prompts, over --max-unread-bytes"
        )


def check_echoes(requests: Sequence[GenerateRequest], tokenizer: Tokenizer, most: int) -> None:
    """An id of a few digits can stand for hundreds of bytes."""
    size = sum(text_bytes(each.token_ids.ids, tokenizer) * (each.n or 1) for each in requests)
    if size > most:
        raise InvalidRequest(f"echo would repeat {size} bytes, over --max-unread-bytes", "echo")


_ITEMS_AT_A_TIME = 128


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
