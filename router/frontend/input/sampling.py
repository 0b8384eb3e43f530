"""Checks a request's sampling options, and fills in the checkpoint's defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from paceline.common.errors import StartupError
from paceline.common.files import read_json
from paceline.proto.control_pb2 import Limits, Model, RoutedExpertsShape
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.routed_experts import row_bytes
from paceline.proto.wire_pb2 import SamplingParameters
from paceline.router.errors import InvalidRequest

MAX_CHOICES = 128
MAX_PROMPTS = 512  # in one completion, each counted once for each of its choices
MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_SALT_CHARACTERS = 256
_GREEDY_TEMPERATURE = 1e-5
_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0, "n": 1}
# Within these, no edit can take a finite logit to infinity. 0.0099 admits 0.01 as a float.
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.0099, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "n": (1, MAX_CHOICES),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_RAW, _PROCESSED = "raw_logprobs", "processed_logprobs"

REPLY_LENGTH = "max_new_tokens"
_COUNTS = "top_k", REPLY_LENGTH
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
# As in vLLM, no other key counts: not do_sample, and not max_length.
DEFAULT_KEYS = "temperature", "top_p", "min_p", *_PENALTIES, *_COUNTS
_MOST_COUNT = 2**32 - 1
# They read "0.5" and 20.0 too. A whole number stays one, as the fingerprint has its text.
_COUNT, _NUMBER = TypeAdapter(int), TypeAdapter[float](int | float)


class Defaults(NamedTuple):
    """A checkpoint's sampling defaults, as --generation-config and its override have left them."""

    sampling: dict[str, float]  # by the request's field
    max_tokens: int = 0  # 0: as many as fit


def normalise_options(
    raw: GenerateRequest, model: Model, defaults: Mapping[str, float]
) -> GenerateRequest:
    """Returns the checked options. `defaults` take precedence over the usual ones."""
    options = GenerateRequest()
    options.CopyFrom(raw)
    options.ClearField("prompt")
    options.ClearField("structured_output")
    options.ClearField("bad_words")
    options.DiscardUnknownFields()
    given = {field.name for field, _ in options.ListFields()}
    for name, default in {**_DEFAULTS, **defaults}.items():
        if name not in given:
            setattr(options, name, default)
    for name, (least, most) in _RANGES.items():
        _check_range(name, getattr(options, name), least, most)
    if options.top_p == 0:
        raise InvalidRequest("top_p is 0; it must be above 0")
    for bias in options.logit_bias.values():
        _check_range("a logit_bias", bias, -100, 100)
    if options.HasField("thinking_token_budget") and not model.HasField("thinking"):
        raise InvalidRequest(
            "thinking_token_budget needs a model with thinking tokens, such as <think>"
        )
    if options.require_tool_call and not model.HasField("tool_call"):
        raise InvalidRequest("require_tool_call needs a model with a tool call token")
    if len(options.cache_salt) > MAX_SALT_CHARACTERS:
        raise InvalidRequest(f"cache_salt has over {MAX_SALT_CHARACTERS} characters", "cache_salt")
    options.top_k = min(options.top_k, model.vocab_size)
    if options.temperature <= _GREEDY_TEMPERATURE or options.top_k == 1:
        options.temperature = 0
    return options


def routed_experts_wanted(
    parameters: SamplingParameters, model: Model, limits: Limits
) -> RoutedExpertsShape | None:
    options, name = parameters.options, "return_routed_experts"
    if not options.return_routed_experts:
        return None
    if not model.HasField("routed_experts"):
        raise InvalidRequest(f"{name} needs a server with --enable-return-routed-experts", name)
    size = parameters.prompt_length * options.n * row_bytes(model.routed_experts)
    if size > limits.max_unread_bytes > 0:
        raise InvalidRequest(
            f"the prompt's routed experts make {size} bytes, over --max-unread-bytes", name
        )
    return model.routed_experts


def wants_processed_logprobs(parameters: SamplingParameters, model: Model) -> bool:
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


def _rule_of_the_reply(parameters: SamplingParameters) -> str | None:
    """Names an option that edits a reply's logits and cannot apply to a prompt's, if any is set."""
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


def read_defaults(model: Model, folder: Path) -> Defaults:
    """Reads generation_config.json.

    A bad value stops the start, or every request would be blamed.
    """
    if not model.generation_config:
        return Defaults({})
    config, values = read_json(folder / "generation_config.json", optional=True), {}
    for name in DEFAULT_KEYS:
        try:
            if config.get(name) is not None:
                values[name] = _checked(name, config[name], model)
        except InvalidRequest as error:
            raise StartupError(
                f"a sampling default cannot be used: {error}. Give another value, or null, in "
                "--override-generation-config; --generation-config none drops all the checkpoint's"
            ) from None
    max_tokens = int(values.pop(REPLY_LENGTH, 0))
    return Defaults(values, max_tokens)


def _checked(name: str, given: Any, model: Model) -> float:
    is_count = name in _COUNTS
    try:
        value = (_COUNT if is_count else _NUMBER).validate_python(given)
    except ValidationError:
        kind = "a whole number" if is_count else "a number"
        raise InvalidRequest(f"{name} is {given!r:.40}; it must be {kind}") from None
    if not is_count:
        normalise_options(GenerateRequest(), model, {name: value})
    elif not -1 <= value <= _MOST_COUNT:
        raise InvalidRequest(f"{name} is {value}; it must be from -1 to {_MOST_COUNT}")
    return max(value, 0) if is_count else value  # -1 is no limit, as 0 is


def _check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise InvalidRequest(
            f"{name} is {value:g}; it must be from {round(least, 2)} to {most}", name
        )
