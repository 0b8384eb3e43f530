"""vLLM's `tokenization_kwargs`: how a call's prompts become tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.api.fields import set_field
from paceline.router.input.validation import Validator

_TRUNCATES = True, "longest_first"
# The values that mean what is done anyway.
_NEUTRAL = {
    "truncation": (False, "do_not_truncate"),
    "truncation_side": ("left",),
    "padding": (False, "do_not_pad"),
    "do_lower_case": (False,),
}


@dataclass(frozen=True)
class Tokenization:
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
        """It wins over the request's own `truncate_prompt_tokens`."""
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
