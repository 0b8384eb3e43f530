"""The sampling defaults of a checkpoint, for --generation-config auto."""

from pathlib import Path
from typing import NamedTuple

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.model.files import read_json
from paceline.proto.system.errors import StartupError
from paceline.router.core.errors import InvalidRequest
from paceline.router.input.sampling import normalise_options

_NAMES = "temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty"


class Defaults(NamedTuple):
    sampling: dict[str, float]  # by the request's field
    max_tokens: int = 0  # 0: as many as fit


def read_defaults(model: Model, folder: Path) -> Defaults:
    """A bad one stops the start, or every request would get the blame."""
    if not model.generation_config:
        return Defaults({})
    path = folder / "generation_config.json"
    config = read_json(path, optional=True)
    sampling = {name: config[name] for name in _NAMES.split() if config.get(name) is not None}
    if sampling.get("top_k") == -1:
        sampling["top_k"] = 0
    try:
        length = GenerateRequest(max_tokens=config.get("max_new_tokens"))
        return Defaults(sampling, normalise_options(length, model, sampling).max_tokens)
    except (InvalidRequest, ValueError, TypeError) as error:
        raise StartupError(f"cannot use {path} (--generation-config): {error}") from None
