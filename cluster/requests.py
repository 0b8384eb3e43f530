"""Makes the client's requests from a prompt and keyword arguments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

from paceline.proto.inference_pb2 import (
    Chat,
    GenerateRequest,
    SpeakRequest,
    TokenIds,
    VerifyRequest,
    Voice,
)

_STRUCTURED_OUTPUTS = ("json_schema", "json_object", "regex", "choice", "grammar", "structural_tag")

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""Text to continue, chat messages with the fields of ChatMessage, or token ids."""


class Options(TypedDict, total=False):
    """These are the fields of GenerateRequest and Chat. None is the same as leaving one out."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    max_drafts: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    n: int | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalize_since_tool_call: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    logprobs_mode: str | None
    return_routed_experts: bool | None
    min_tokens: int | None
    thinking_token_budget: int | None
    require_tool_call: bool | None
    json_schema: str | Mapping[str, Any] | None
    strict_schema: bool | None
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    structural_tag: str | Mapping[str, Any] | None
    grammar_from_first_token: bool | None
    cache_salt: str | None
    prompt_cache_key: str | None
    priority: int | None
    include_stop_str_in_output: bool | None
    keep_special_tokens: bool | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    clamp_max_tokens: bool | None
    truncate_prompt_tokens: int | None
    ignore_generation_config: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    tool_name: str | None
    parallel_tool_calls: bool | None
    template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


def _with_json(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = fields.get(name)
    return {**fields, name: json.dumps(value)} if isinstance(value, Mapping) else dict(fields)


def make_request(prompt: Prompt, options: Options) -> GenerateRequest:
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    fields = _with_json(_with_json(fields, "json_schema"), "structural_tag")
    if "choice" in fields:
        fields["choice"] = {"values": fields["choice"]}
    if not fields.get("json_object"):
        fields.pop("json_object", None)
    # Protobuf would keep the last in silence.
    if len(shapes := [name for name in _STRUCTURED_OUTPUTS if name in fields]) > 1:
        raise ValueError(f"give only one of {' and '.join(shapes)}")
    chat = {name: fields.pop(name) for name in Chat.DESCRIPTOR.fields_by_name if name in fields}
    if isinstance(prompt, Mapping | bytes):
        raise TypeError("a prompt is a string, a list of messages or a list of token ids")
    if len(prompt) and isinstance(prompt[0], Mapping):
        chat["tools"] = [_with_json(tool, "parameters") for tool in chat.get("tools", ())]
        chat["messages"] = prompt
        return GenerateRequest(chat=Chat(**_with_json(chat, "template_kwargs")), **fields)
    if chat:
        raise ValueError(f"{' and '.join(chat)} can only go with chat messages")
    if isinstance(prompt, str):
        return GenerateRequest(text=prompt, **fields)
    return GenerateRequest(token_ids=TokenIds(ids=cast(Sequence[int], prompt)), **fields)


def make_verify_request(
    prompt: Prompt, token_ids: Sequence[int], fingerprint: str, options: Options
) -> VerifyRequest:
    request = make_request(prompt, options)
    return VerifyRequest(request=request, token_ids=token_ids, system_fingerprint=fingerprint)


class SpeechOptions(TypedDict, total=False):
    """These are the fields of SpeakRequest and Voice. None is the same as leaving one out."""

    transcript: str | None
    clip: bytes | None
    frames: Sequence[Sequence[int]] | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    logprobs: bool | None
    codes_only: bool | None
    cache_salt: str | None


def make_speak_request(text: str, options: SpeechOptions) -> SpeakRequest:
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if "frames" in fields:
        fields["frames"] = [{"codes": frame} for frame in fields["frames"]]
    voice = {name: fields.pop(name) for name in Voice.DESCRIPTOR.fields_by_name if name in fields}
    return SpeakRequest(text=text, voice=Voice(**voice) if voice else None, **fields)
