"""Checks that a folder holds other weights for the model being served, and pins them."""

import filecmp
from pathlib import Path

from paceline.cluster.planning.edits import copy_small_files, edited_files
from paceline.cluster.planning.fingerprint import model_digest
from paceline.cluster.planning.model_source import SMALL_FILES
from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import Model
from paceline.proto.model.files import MODELOPT_CONFIG
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.families.registry import read_config
from paceline.worker.spec.quantization import ROUNDINGS
from paceline.worker.spec.shards import (
    INDEX,
    find_shards,
    has_half_weights,
    locate_tensors,
    pin_shards,
)

_OF_THE_WEIGHTS = "config.json", MODELOPT_CONFIG, INDEX
_KEPT = [name for name in SMALL_FILES if name not in _OF_THE_WEIGHTS]


def pin_new_weights(served: Model, folder: Path, private: Path, settings: Settings) -> Model:
    """Fills the empty folder `private`, and returns the model that is then in it."""
    if served.dummy:
        raise StartupError("a server with --load-format dummy cannot reload weights")
    if not folder.is_dir():
        raise StartupError(f"{folder} is not a folder")
    copy_small_files(Path(served.folder), private, {}, _KEPT)
    copy_small_files(folder, private, edited_files(folder, settings), _OF_THE_WEIGHTS)
    rounding = ROUNDINGS[settings.quantization]
    if read_config(private, rounding) != read_config(Path(served.folder), rounding):
        raise StartupError(f"the config.json of {folder} means another model than the one served")
    pin_shards(find_shards(folder), private)
    if has_half_weights(locate_tensors(private)) != served.half_weights:
        raise StartupError(f"either the weights of {folder} or those served are fp16, but not both")
    model = Model()
    model.CopyFrom(served)
    model.folder, model.revision = str(private), ""
    model.digest = model_digest(model, private)
    return model


def ignored_files(served: Model, folder: Path, settings: Settings) -> list[str]:
    """The folder's small files that differ from those in use, which stay."""
    ours, edited = Path(served.folder), edited_files(folder, settings)
    return [
        name
        for name in _KEPT
        if name not in edited
        and (folder / name).exists()
        and not ((ours / name).exists() and filecmp.cmp(ours / name, folder / name, shallow=False))
    ]
