"""Checks how a request wants its tokens picked, and fills in the defaults."""

from collections.abc import Mapping

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.core.errors import InvalidRequest

MAX_CHOICES = 128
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


def _check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise InvalidRequest(
            f"{name} is {value:g}; it must be from {round(least, 2)} to {most}", name
        )


def normalise_options(
    raw: GenerateRequest, model: Model, defaults: Mapping[str, float]
) -> GenerateRequest:
    """`defaults` come before the usual ones."""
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
