"""Writes what a generation has made as paceline.v1's response."""

from paceline.proto.inference_pb2 import GenerateResponse
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta


def response_of(generation: Generation, deltas: list[Delta], *, first: bool) -> GenerateResponse:
    """Only the `first` has what describes the request, and only the last has the usage."""
    response = GenerateResponse()
    for delta in deltas:
        delta.flattened(response.choices.add())
    if first:
        response.seed = generation.request.options.seed
        response.system_fingerprint = generation.fingerprint
        response.template_date = generation.request.template_date
        response.prompt_logprobs.extend(generation.replies[0].prompt_logprobs)
    if generation.ended and not generation.error:
        response.usage.CopyFrom(generation.usage())
    return response
