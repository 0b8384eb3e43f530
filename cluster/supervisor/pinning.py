"""Gives a node's processes a model that cannot change under them.

They read private folders. Each holds copies of a model's small files, and for its weights their
real paths, stamps and digests, which every load checks. So an edited config or tokenizer, or a
moved link, has no effect, and changed weights are never served.
"""

from collections.abc import Sequence
from pathlib import Path

from paceline.cluster.planning.digests import hashed_shards
from paceline.cluster.planning.edits import copy_small_files
from paceline.cluster.planning.fingerprint import model_digest
from paceline.cluster.planning.model_source import needs_weight_files
from paceline.proto.control_pb2 import Launch, Model
from paceline.proto.system.errors import ModelChanged, StartupError
from paceline.worker.spec.shards import pin_shards
from paceline.worker.spec.stamps import FileVersion, require_unchanged


def pin_models(launches: Sequence[Launch], private: Path) -> dict[str, str]:
    """Points the launches at folders under `private`. Returns the original of each."""
    rank, model, drafter = launches[-1], private / "model", private / "drafter"
    originals = {str(model): rank.model.folder}
    copy_small_files(Path(rank.model.folder), model, rank.edited_files)
    if needs_weight_files(rank.model):
        pin_shards(hashed_shards(Path(rank.model.folder)), model)
    if rank.drafter.folder:
        originals[str(drafter)] = rank.drafter.folder
        copy_small_files(Path(rank.drafter.folder), drafter, {})
        if not rank.model.dummy:
            pin_shards(hashed_shards(Path(rank.drafter.folder)), drafter)
    _require_as_planned(rank, model)
    for launch in launches:
        launch.ClearField("stamps")
        launch.ClearField("edited_files")
        launch.model.folder = str(model)
        if launch.drafter.folder:
            launch.drafter.folder = str(drafter)
    return originals


def _require_as_planned(rank: Launch, pinned: Path) -> None:
    """Another server that shares the hub's cache may have downloaded the same files again."""
    try:
        require_unchanged(rank.stamps)
    except ModelChanged:
        if not _has_the_planned_bytes(rank, pinned):
            raise


def _has_the_planned_bytes(rank: Launch, pinned: Path) -> bool:
    planned = (FileVersion(path, stamp) for path, stamp in rank.stamps.items())
    if any(each.size != FileVersion.now(Path(each.path)).size for each in planned):
        return False
    model = Model()
    model.CopyFrom(rank.model)
    model.folder = str(pinned)
    try:
        return model_digest(model, pinned) == model.digest
    except StartupError:
        return False
