"""The forms that vLLM takes prompts and conversations in, as the prompts of requests."""

import json
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from pydantic import BaseModel

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.api.fields import set_field
from paceline.router.api.openai.bodies import Conversation
from paceline.router.api.openai.translation import chat_of


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # only for the result to show
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]

_KEYS = "prompt", "prompt_token_ids", "cache_salt"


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
    """Read as the HTTP API reads them, so that the same messages make the same prompt."""
    body = json.dumps({"messages": messages, **fields}, default=_plain)
    return GenerateRequest(chat=chat_of(Conversation.read(body.encode())))


def _plain(value: object) -> Any:
    if isinstance(value, BaseModel):  # such as a message from OpenAI's SDK
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a chat cannot hold a {type(value).__name__}")
