"""The sampling defaults of a checkpoint, as --generation-config and its override have left them."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.model.files import read_json
from paceline.proto.system.errors import StartupError
from paceline.router.core.errors import InvalidRequest
from paceline.router.input.sampling import normalise_options

REPLY_LENGTH = "max_new_tokens"
_COUNTS = "top_k", REPLY_LENGTH
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
# As in vLLM, no other key counts: not do_sample, and not max_length.
DEFAULT_KEYS = "temperature", "top_p", "min_p", *_PENALTIES, *_COUNTS
_MOST_COUNT = 2**32 - 1
# They read "0.5" and 20.0 too. A whole number stays one, as the fingerprint has its text.
_COUNT, _NUMBER = TypeAdapter(int), TypeAdapter[float](int | float)


class Defaults(NamedTuple):
    sampling: dict[str, float]  # by the request's field
    max_tokens: int = 0  # 0: as many as fit


def read_defaults(model: Model, folder: Path) -> Defaults:
    """A bad one stops the start, or every request would get the blame."""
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
