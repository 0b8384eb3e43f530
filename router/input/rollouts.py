"""Checks what trainers ask for beside tokens: routed experts and processed logprobs."""

from paceline.proto.control_pb2 import Limits, Model, RoutesShape
from paceline.proto.protocol.routes import row_bytes
from paceline.proto.wire_pb2 import PickParameters
from paceline.router.core.errors import InvalidRequest

_RAW, _PROCESSED = "raw_logprobs", "processed_logprobs"


def routes_wanted(parameters: PickParameters, model: Model, limits: Limits) -> RoutesShape | None:
    options, name = parameters.options, "return_routed_experts"
    if not options.return_routed_experts:
        return None
    if not model.HasField("routes"):
        raise InvalidRequest(f"{name} needs a server with --enable-return-routed-experts", name)
    size = parameters.prompt_length * options.n * row_bytes(model.routes)
    if size > limits.max_unread_bytes > 0:
        raise InvalidRequest(
            f"the prompt's routed experts make {size} bytes, over --max-unread-bytes", name
        )
    return model.routes


def wants_processed_logprobs(parameters: PickParameters, model: Model) -> bool:
    options = parameters.options
    mode = options.logprobs_mode or model.logprobs_mode or _RAW
    if mode not in (_RAW, _PROCESSED):
        raise InvalidRequest(
            f"logprobs_mode is {mode!r:.40}; it must be {_RAW} or {_PROCESSED}", "logprobs_mode"
        )
    scores = mode == _PROCESSED and options.HasField("prompt_logprobs")
    if scores and (rule := _rule_of_the_reply(parameters)):
        raise InvalidRequest(
            f"{_PROCESSED} of a prompt cannot go with {rule}, which applies to the reply alone",
            "logprobs_mode",
        )
    return mode == _PROCESSED


def _rule_of_the_reply(parameters: PickParameters) -> str | None:
    options = parameters.options
    rules = {
        "logit_bias": options.logit_bias,
        "repetition_penalty": options.repetition_penalty != 1,
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
        "allowed_token_ids": options.allowed_token_ids,
        "bad_words": parameters.bad_words,
        "min_tokens": options.min_tokens,
        "thinking_token_budget": options.HasField("thinking_token_budget"),
        "require_tool_call": options.require_tool_call,
        "a structured output or a tool's grammar": parameters.grammar,
    }
    return next((name for name, is_set in rules.items() if is_set), None)
