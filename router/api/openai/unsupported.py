"""Refuses a field by name, and points to the one that does its job."""

from collections.abc import Collection
from difflib import get_close_matches

from paceline.router.core.errors import InvalidRequest

_INSTEAD = {
    "guided_json": "structured_outputs.json",
    "guided_regex": "structured_outputs.regex",
    "guided_choice": "structured_outputs.choice",
    "guided_grammar": "structured_outputs.grammar",
    "ebnf": "structured_outputs.grammar",
    "format": "response_format",
    "functions": "tools",
    "function_call": "tool_choice",
    "tool_name": "tool_choice",
    "enable_thinking": "chat_template_kwargs.enable_thinking",
    "template_kwargs": "chat_template_kwargs",
    "keep_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "best_of": "n",
    "text": "prompt",
    "token_ids": "prompt",
}
_LEAST_LIKENESS = 0.85


def unsupported(name: str, known: Collection[str]) -> InvalidRequest:
    name = name[:80]
    message = f"{name} is not supported"
    if (instead := _INSTEAD.get(name, "")).partition(".")[0] in known:
        message += f"; use {instead}"
    elif alike := get_close_matches(name, known, 1, _LEAST_LIKENESS):
        message += f"; did you mean {alike[0]}?"
    return InvalidRequest(message, name)
