"""Gives a node's processes a model that cannot change under them.

They read private folders. Each holds copies of a model's small files, and for its weights their
real paths and stamps, which every load checks. So an edited config or tokenizer, or a moved link,
has no effect, and changed weights are never served.
"""

from collections.abc import Sequence
from pathlib import Path

from paceline.cluster.planning.digests import with_digest
from paceline.cluster.planning.edits import copy_small_files
from paceline.cluster.planning.model_source import needs_weight_files
from paceline.proto.control_pb2 import Launch
from paceline.worker.spec.shards import find_shards, pin_shards
from paceline.worker.spec.stamps import require_unchanged


def pin_models(launches: Sequence[Launch], private: Path) -> dict[str, str]:
    """Points the launches at folders under `private`. Returns the original of each."""
    rank, model, drafter = launches[-1], private / "model", private / "drafter"
    speaks, originals = rank.model.HasField("speech"), {str(model): rank.model.folder}
    copy_small_files(Path(rank.model.folder), model, rank.edited_files)
    if needs_weight_files(rank.model):
        shards = find_shards(Path(rank.model.folder))
        # A codec's processes come and go while the ranks serve, so a digest lets them outlive a
        # file that was only moved or copied back.
        pin_shards({n: with_digest(each) if speaks else each for n, each in shards.items()}, model)
    if rank.drafter.folder:
        originals[str(drafter)] = rank.drafter.folder
        copy_small_files(Path(rank.drafter.folder), drafter, {})
        if not rank.model.dummy:
            pin_shards(find_shards(Path(rank.drafter.folder)), drafter)
    require_unchanged(rank.stamps)  # so these are the files that the launches were planned for
    for launch in launches:
        launch.ClearField("stamps")
        launch.ClearField("edited_files")
        launch.model.folder = str(model)
        if launch.drafter.folder:
            launch.drafter.folder = str(drafter)
    return originals
