"""Which safetensors file supplies each tensor. Nothing here imports torch."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from paceline.proto.model.files import read_json
from paceline.proto.system.errors import StartupError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. Any others in the folder are strays."""
    return sorted(set(_index(folder).values())) or [SINGLE_FILE]


def locate_tensors(folder: Path) -> dict[str, Path]:
    held = {shard: _tensor_names(folder / shard) for shard in shard_names(folder)}
    index = _index(folder) or dict.fromkeys(sorted(held[SINGLE_FILE]), SINGLE_FILE)
    for name, shard in index.items():
        if name not in held[shard]:
            raise StartupError(f"tensor {name} is not in {shard}, where the index puts it")
    for shard, names in held.items():
        if unlisted := sorted(names - index.keys()):
            raise StartupError(f"tensor {unlisted[0]} is in {shard}, but not in the index")
    return {name: folder / shard for name, shard in index.items()}


def has_half_weights(files: dict[str, Path]) -> bool:
    for shard in set(files.values()):
        with safe_open(shard, "numpy") as file:
            if any(file.get_slice(name).get_dtype() == "F16" for name in file.keys()):  # noqa: SIM118
                return True
    return False


def _index(folder: Path) -> dict[str, str]:
    index = read_json(folder / INDEX, optional=True).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise StartupError(f"the weight_map of {INDEX} does not map tensors to files")
    return index


def _tensor_names(shard: Path) -> set[str]:
    if not shard.is_file():
        raise StartupError(f"the weights file {shard.name} is missing from {shard.parent}")
    try:
        with safe_open(shard, "numpy") as file:
            return set(file.keys())
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {shard}: {error}") from None
