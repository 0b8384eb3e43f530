"""Checks that a folder holds other weights for the model being served, and pins them."""

import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from paceline.cluster.planning.digests import hashed_shards
from paceline.cluster.planning.edits import copy_small_files, edited_files
from paceline.cluster.planning.fingerprint import model_digest
from paceline.cluster.planning.model_source import SMALL_FILES, refuse_an_adapter
from paceline.cluster.planning.same_text import mean_the_same, same_bytes
from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import DrafterSource, Model
from paceline.proto.model.files import MODELOPT_CONFIG
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.families.registry import read_config
from paceline.worker.spec.quantization import ROUNDINGS
from paceline.worker.spec.shards import (
    INDEX,
    find_shards,
    has_half_weights,
    layout_of,
    locate_tensors,
    pin_shards,
)
from paceline.worker.spec.stamps import again_if_touched

_OF_THE_WEIGHTS = "config.json", MODELOPT_CONFIG, INDEX
_KEPT = [name for name in SMALL_FILES if name not in _OF_THE_WEIGHTS]
_DRY_RUN = sys.executable, "-P", "-m", "paceline.worker.step.dry_run"
_DRY_RUN_SECONDS = 600


@dataclass(frozen=True)
class NewWeights:
    model: Model
    ignored_files: list[str]  # the folder's small files that differ from those in use, which stay


def pin_new_weights(
    served: Model, drafter: DrafterSource, folder: Path, private: Path, settings: Settings
) -> NewWeights:
    """Fills the empty folder `private`. The slow hashing comes after every check."""
    if served.dummy:
        raise StartupError("a server with --load-format dummy cannot reload weights")
    if not folder.is_dir():
        raise StartupError(f"{folder} is not a folder")
    refuse_an_adapter(folder)
    edited = edited_files(folder, settings)
    copy_small_files(Path(served.folder), private, {}, _KEPT)
    copy_small_files(folder, private, edited, _OF_THE_WEIGHTS)
    rounding = ROUNDINGS[settings.quantization]
    if read_config(private, rounding) != read_config(Path(served.folder), rounding):
        raise StartupError(f"the config.json of {folder} means another model than the one served")
    again_if_touched(partial(_check_and_pin, served, drafter, folder, private))
    model = Model()
    model.CopyFrom(served)
    model.folder, model.revision = str(private), ""
    with TemporaryDirectory(dir=private) as saved:
        copy_small_files(folder, Path(saved), edited)
        return _identify(model, Path(saved), [name for name in _KEPT if name not in edited])


def _identify(model: Model, saved: Path, kept: list[str]) -> NewWeights:
    """If the `saved` files mean the same, it gets the digest of a server started on them."""
    private = Path(model.folder)
    present = [name for name in kept if (private / name).exists() or (saved / name).exists()]
    differing = [name for name in present if not same_bytes(private / name, saved / name)]
    as_saved = bool(differing) and mean_the_same(model, private, saved)
    model.digest = model_digest(model, saved if as_saved else private)
    ignored = [] if as_saved else [name for name in differing if (saved / name).exists()]
    return NewWeights(model, ignored)


def _check_and_pin(served: Model, drafter: DrafterSource, folder: Path, private: Path) -> None:
    pin_shards(find_shards(folder), private)
    _require_loadable(served, drafter, private)
    pin_shards(hashed_shards(private), private)


def _require_loadable(served: Model, drafter: DrafterSource, private: Path) -> None:
    tensors = locate_tensors(private)
    if has_half_weights(tensors) != served.half_weights:
        raise StartupError(
            f"either the weights of {private} or those served are fp16, but not both"
        )
    if drafter.folder:
        locate_tensors(Path(drafter.folder))  # the next ranks must load it again
    with suppress(StartupError):  # the served files may have been overwritten
        if layout_of(tensors) == layout_of(locate_tensors(Path(served.folder))):
            return
    _dry_run(private, drafter)


def _dry_run(private: Path, drafter: DrafterSource) -> None:
    """A model has several layouts, and only the loader knows them. It needs torch."""
    ended = subprocess.run(
        [*_DRY_RUN, private, drafter.kind],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_DRY_RUN_SECONDS,
        start_new_session=True,
    )
    if ended.returncode:
        died = f"the check of its tensors ended with status {ended.returncode}"
        raise StartupError(ended.stdout.strip() or died)
