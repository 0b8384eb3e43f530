"""The requests that only OpenAI's routes take, and how a completion's become paceline.v1's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import field_validator

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.errors import InvalidRequest, check_count
from paceline.router.frontend.apis.shared.bodies import Conversation, Items, Named, Sampled
from paceline.router.frontend.apis.shared.translation import sampled_request
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.input.sampling import MAX_CHOICES, MAX_PROMPTS
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.parsing import set_field
from paceline.router.frontend.ports import MAX_REQUEST_BYTES

# ruff: noqa: RUF012 (pydantic copies its defaults)

_COMPLETION_TOKENS = 16  # OpenAI's default


class CompletionBody(Sampled):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    prompt_seeds: Items[int] = []  # one for each prompt, in place of seed
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, raw: Any) -> Any:
        return None if raw is False else raw

    @property
    def is_batch(self) -> bool:
        prompt = self.prompt
        return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)

    def prompt_copies(self, choices: int) -> int:
        return choices if self.echo or super().prompt_copies(choices) else 0


class TokenizeBody(Conversation):
    prompt: str = ""
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Named):
    tokens: Items[int]


def completion_requests(body: CompletionBody, validator: Validator) -> list[GenerateRequest]:
    """Makes one request for each of the body's prompts."""
    prompts: list[Any] = list(body.prompt) if body.is_batch else [body.prompt]
    check_count("prompt times n", range(len(prompts) * min(body.n or 1, MAX_CHOICES)), MAX_PROMPTS)
    limit = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
    if body.return_routed_experts and limit == 0:
        raise InvalidRequest("return_routed_experts needs a max_tokens of 1 or more", "max_tokens")
    scores = [body.prompt_logprobs, body.logprobs if body.echo else None]
    shared = sampled_request(
        body,
        # A request to score the prompt alone makes one token, which is not shown.
        max_tokens=1 if body.echo and limit == 0 else limit,
        logprobs=body.logprobs,
        prompt_logprobs=max((each for each in scores if each is not None), default=None),
    )
    if shared.ByteSize() * len(prompts) > MAX_REQUEST_BYTES:
        raise InvalidRequest(
            f"the options, once for each prompt, are over {MAX_REQUEST_BYTES} bytes"
        )
    requests = []
    for prompt in prompts:
        requests.append(request := GenerateRequest())
        request.CopyFrom(shared)
        if not isinstance(prompt, str):
            set_field(request, "token_ids", {"ids": prompt})
        elif body.add_special_tokens:
            request.text = prompt
        else:
            to_truncate = body.truncate_prompt_tokens is not None
            validator.lengths.check_prompt(prompt, to_truncate=to_truncate)
            request.token_ids.ids.extend(validator.tokenizer.encode(prompt, add_bos=False))
    if body.prompt_seeds and (len(body.prompt_seeds) != len(prompts) or body.seed is not None):
        name = "prompt_seeds"
        raise InvalidRequest(f"{name} must have one for each prompt, in place of seed", name)
    for request, seed in zip(requests, body.prompt_seeds, strict=False):
        set_field(request, "seed", seed)
    return requests


def check_echoes(requests: Sequence[GenerateRequest], tokenizer: Tokenizer, most: int) -> None:
    """Refuses too long an echo. An id of a few digits can stand for hundreds of bytes."""
    size = sum(text_bytes(each.token_ids.ids, tokenizer) * (each.n or 1) for each in requests)
    if size > most:
        raise InvalidRequest(f"echo would repeat {size} bytes, over --max-unread-bytes", "echo")


def text_bytes(tokens: Sequence[int], tokenizer: Tokenizer) -> int:
    return sum(len(tokenizer.bytes_of(token)) * count for token, count in Counter(tokens).items())
