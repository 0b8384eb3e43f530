"""Turns vLLM's forms of prompts and conversations into the prompts of requests."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NotRequired, Self, TypedDict

from pydantic import BaseModel

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.frontend.apis.shared.bodies import Conversation
from paceline.router.frontend.apis.shared.translation import chat_of
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.parsing import set_field

_KEYS = "prompt", "prompt_token_ids", "cache_salt"
_TRUNCATES = True, "longest_first"
# The values that mean what is done anyway.
_NEUTRAL = {
    "truncation": (False, "do_not_truncate"),
    "truncation_side": ("left",),
    "padding": (False, "do_not_pad"),
    "do_lower_case": (False,),
}


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # only for the result to show
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]


def as_prompts(given: Prompt | Iterable[Prompt]) -> list[Any]:
    if isinstance(given, str | Mapping):
        return [given]
    items = list(given)
    return [items] if items and isinstance(items[0], Integral) else items


def as_conversations(given: Messages | Iterable[Messages]) -> list[Any]:
    if isinstance(given, str | Mapping):
        raise TypeError("messages must be a list of messages, or a list of such lists")
    items = list(given)
    return [items] if items and isinstance(items[0], Mapping | BaseModel) else items


def completion_request(prompt: Prompt) -> GenerateRequest:
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    given: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {key: prompt}
    if others := [name for name in given if name not in _KEYS and given[name] is not None]:
        raise ValueError(f"{', '.join(others)} is not supported; a prompt takes {', '.join(_KEYS)}")
    request = GenerateRequest(cache_salt=given.get("cache_salt") or "")
    if (ids := given.get("prompt_token_ids")) is not None:
        set_field(request, "token_ids", {"ids": list(ids)})
    else:
        set_field(request, "text", given.get("prompt", ""))
    return request


def given_text(prompt: object) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def chat_request(messages: Messages, **fields: Any) -> GenerateRequest:
    """Reads messages as the HTTP API does, so that the same ones make the same prompt."""
    body = json.dumps({"messages": messages, **fields}, default=_plain)
    return GenerateRequest(chat=chat_of(Conversation.read(body.encode())))


def _plain(value: object) -> Any:
    if isinstance(value, BaseModel):  # such as a message from OpenAI's SDK
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a chat cannot hold a {type(value).__name__}")


@dataclass(frozen=True)
class Tokenization:
    """Holds vLLM's `tokenization_kwargs`, which say how a call's prompts become tokens."""

    truncate_prompt_tokens: int | None
    add_special_tokens: bool | None

    @classmethod
    def read(cls, kwargs: Mapping[str, Any] | None) -> Self:
        rest = {name: value for name, value in (kwargs or {}).items() if value is not None}
        kept, adds = rest.pop("truncate_prompt_tokens", None), rest.pop("add_special_tokens", None)
        if rest.get("truncation") in _TRUNCATES:  # transformers' spelling
            del rest["truncation"]
            kept = rest.pop("max_length", -1 if kept is None else kept)
        for name, value in rest.items():
            if value not in _NEUTRAL.get(name, ()):
                raise TypeError(f"not supported: {name}={value!r:.40} in tokenization_kwargs")
        return cls(kept, adds)

    def apply(self, request: GenerateRequest, validator: Validator) -> None:
        """Edits the request, overriding its own `truncate_prompt_tokens`."""
        if self.truncate_prompt_tokens is not None:
            set_field(request, "truncate_prompt_tokens", self.truncate_prompt_tokens)
        if request.truncate_prompt_tokens == -1 and request.max_tokens >= validator.max_length:
            # A reply with no limit of its own must not crowd out the prompt.
            request.truncate_prompt_tokens = validator.max_length - 1
        if self.add_special_tokens and request.HasField("chat"):
            raise ValueError("add_special_tokens cannot go with a chat, whose template adds them")
        if self.add_special_tokens is False and request.text:
            ids = validator.tokenizer.encode(request.text, add_bos=False)
            request.token_ids.ids.extend(ids)
