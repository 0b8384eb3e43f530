"""Where each tensor lies in a folder's safetensors files. Nothing here imports torch."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from safetensors import SafetensorError, safe_open

from paceline.proto.model.files import read_json, refuse_lfs_pointer
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.stamps import FileVersion, require_unchanged

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_PINS = "pinned-shards.json"  # stands in for the shards, in a server's private copy of a folder
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class StoredTensor:
    shard: FileVersion
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    start: int  # in the file
    end: int


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. Any others in the folder are strays."""
    return sorted(set(_index(folder).values())) or [SINGLE_FILE]


def find_shards(folder: Path) -> dict[str, FileVersion]:
    """Those that are pinned in the folder, or else those in it now, wherever links lead."""
    if pins := read_json(folder / _PINS, optional=True):
        pinned = {name: FileVersion(**pin) for name, pin in pins.items()}
        if (renewed := {name: each.renewed() for name, each in pinned.items()}) != pinned:
            with suppress(OSError):  # it only saves the next load from hashing them again
                pin_shards(renewed, folder)
        return renewed
    shards = {}
    for name in shard_names(folder):
        if not (folder / name).is_file():
            raise StartupError(f"the weights file {name} is missing from {folder}")
        refuse_lfs_pointer(folder / name)
        shards[name] = FileVersion.now((folder / name).resolve())
    return shards


def pin_shards(shards: Mapping[str, FileVersion], folder: Path) -> None:
    """In one step, as other processes may be reading the pins or renewing them."""
    with NamedTemporaryFile("w", dir=folder, delete=False) as file:
        json.dump({name: asdict(each) for name, each in shards.items()}, file)
    Path(file.name).replace(folder / _PINS)


def locate_tensors(folder: Path) -> dict[str, StoredTensor]:
    held = {name: _read_header(shard) for name, shard in find_shards(folder).items()}
    index = _index(folder) or dict.fromkeys(sorted(held[SINGLE_FILE]), SINGLE_FILE)
    for name, shard in index.items():
        if name not in held[shard]:
            raise StartupError(f"tensor {name} is not in {shard}, where the index puts it")
    for shard, tensors in held.items():
        if unlisted := sorted(name for name in tensors if name not in index):
            raise StartupError(f"tensor {unlisted[0]} is in {shard}, but not in the index")
    return {name: held[shard][name] for name, shard in index.items()}


def layout_of(tensors: Mapping[str, StoredTensor]) -> dict[str, object]:
    """All that their headers tell a loader, but for where they lie."""
    return {name: (each.dtype, each.shape) for name, each in tensors.items()}


def has_half_weights(tensors: Mapping[str, StoredTensor]) -> bool:
    """Scales do not count: AWQ's and GPTQ's are fp16 whatever the model's type."""
    return any(each.dtype == "F16" for name, each in tensors.items() if name.endswith("weight"))


@contextmanager
def unchanged_throughout(tensors: Iterable[StoredTensor]) -> Iterator[None]:
    """For a block that copies them. A change is also the real cause of any error in it."""
    stamps = {each.shard.path: each.shard.stamp for each in tensors}
    try:
        yield
    finally:
        require_unchanged(stamps)


def _index(folder: Path) -> dict[str, str]:
    index = read_json(folder / INDEX, optional=True).get("weight_map", {})
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise StartupError(f"the weight_map of {INDEX} does not map tensors to files")
    return index


def _read_header(shard: FileVersion) -> dict[str, StoredTensor]:
    """The library checks it, but does not tell the offsets."""
    try:
        with shard.opened() as file, safe_open(shard.path, "numpy"):
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header, data = json.loads(file.read(length)), _LENGTH_BYTES + length
    except SafetensorError as error:
        raise StartupError(f"cannot read {shard.path}: {error}") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = (data + offset for offset in entry["data_offsets"])
        tensors[name] = StoredTensor(shard, entry["dtype"], tuple(entry["shape"]), start, end)
    return tensors
