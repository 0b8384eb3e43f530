"""The forms that vLLM takes prompts and conversations in, as the prompts of requests."""

import json
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from pydantic import BaseModel

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.api.fields import set_field
from paceline.router.api.openai.bodies import Conversation
from paceline.router.api.openai.translation import chat_of

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with `prompt` or `prompt_token_ids`."""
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
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if others := [name for name in prompt if name not in _KEYS and prompt[name] is not None]:
        raise ValueError(f"{', '.join(others)} is not supported; a prompt takes {', '.join(_KEYS)}")
    request = GenerateRequest(cache_salt=prompt.get("cache_salt") or "")
    if (ids := prompt.get("prompt_token_ids")) is not None:
        set_field(request, "token_ids", {"ids": list(ids)})
    else:
        set_field(request, "text", prompt.get("prompt", ""))
    return request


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
