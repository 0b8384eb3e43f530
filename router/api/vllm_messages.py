"""Translates between vLLM's gRPC messages and paceline.v1's."""

from collections.abc import Sequence
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Choice,
    GenerateRequest,
    Logprobs,
)
from paceline.router.api.fields import set_field
from paceline.router.core.errors import InvalidRequest
from paceline.router.output.generation import Generation

_HANDLED = {"request_id", "tokenized", "text", "sampling_params", "stream"}
# Replies hold no text, so most of what shapes text is inert.
_INERT = {"spaces_between_special_tokens", "skip_special_tokens"}
_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length"}


def read_request(raw: vllm.GenerateRequest) -> GenerateRequest:
    """Our fields have vLLM's names. Its "zero means unset" holds, as a zero is never listed."""
    for field, value in raw.ListFields():
        if field.name not in _HANDLED and (field.name, value) != ("data_parallel_rank", 0):
            raise InvalidRequest(f"{field.name} is not supported")
    request = GenerateRequest()
    request.token_ids.ids.MergeFrom(raw.tokenized.input_ids)
    if raw.text:
        request.text = raw.text
    for field, value in raw.sampling_params.ListFields():
        if field.name == "choice":
            request.choice.values.extend(value.choices)
            request.choice.SetInParent()
        elif field.name in GenerateRequest.DESCRIPTOR.fields_by_name:
            set_field(request, field.name, value)
        elif field.name not in _INERT:
            raise InvalidRequest(f"{field.name} is not supported")
    return request


def _tops(entries: Sequence[Logprobs]) -> list[vllm.TopLogProbs]:
    return [vllm.TopLogProbs(values=each.top_logprobs, token_ids=each.top_ids) for each in entries]


def _logprobs(generation: Generation, choice: Choice, with_prompt: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if choice.logprobs:
        fields["output_logprobs"] = vllm.OutputLogProbs(
            token_logprobs=[each.logprob for each in choice.logprobs],
            token_ids=choice.token_ids,
            top_logprobs=_tops(choice.logprobs),
        )
    if with_prompt and generation.request.options.HasField("prompt_logprobs"):
        entries = generation.replies[0].prompt_logprobs
        fields["input_logprobs"] = vllm.InputLogProbs(
            token_logprobs=[{}, *({"value": each.logprob} for each in entries)],
            token_ids=generation.request.prompt,
            top_logprobs=[vllm.TopLogProbs(), *_tops(entries)],
        )
    return fields


def _counts(generation: Generation, index: int) -> dict[str, Any]:
    cached = generation.sequences[0].cached_tokens
    return {
        "index": index,
        "prompt_tokens": len(generation.request.prompt),
        "cached_tokens": cached,
    }


def chunk(generation: Generation, choice: Choice, first: bool) -> vllm.GenerateResponse:
    message = vllm.GenerateStreamChunk(
        token_ids=choice.token_ids,
        completion_tokens=len(choice.token_ids),
        **_counts(generation, choice.index),
        **_logprobs(generation, choice, first),
    )
    return vllm.GenerateResponse(chunk=message)


def complete(generation: Generation, choice: Choice, streamed: bool) -> vllm.GenerateResponse:
    """With the choice's totals. One that has not finished was aborted."""
    sequence = generation.sequences[choice.index]
    message = vllm.GenerateComplete(
        output_ids=sequence.tokens[len(generation.request.prompt) :],
        finish_reason=_FINISH_REASONS.get(choice.finish_reason, "abort"),
        completion_tokens=sequence.generated,
        spec_draft_tokens=sequence.drafted,
        spec_accepted_tokens=sum(sequence.accepted.elements()),
        **_counts(generation, choice.index),
        **({} if streamed else _logprobs(generation, choice, True)),
    )
    if choice.HasField("stop_token_id"):
        message.matched_token_id = choice.stop_token_id
    elif choice.HasField("stop_string"):
        message.matched_stop_str = choice.stop_string
    return vllm.GenerateResponse(complete=message)
