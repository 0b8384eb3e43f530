"""Makes a node's private folder, for its sockets and a model that cannot change under them.

A pinned model has copies of the small files, and for the weights their real paths, stamps and
digests, which every load checks. So an edited config or tokenizer, or a moved link, has no effect,
and changed weights are never served.

Invariant: no way of ending leaves the folder for good.
"""

import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.cluster.planning.edits import copy_small_files
from paceline.cluster.planning.fingerprint import hashed_shards, model_digest
from paceline.cluster.planning.model_source import needs_weight_files
from paceline.common.errors import ModelChanged, StartupError
from paceline.proto.control_pb2 import Launch, Model
from paceline.worker.config.shards import FileVersion, pin_shards, require_unchanged

_PREFIX = "paceline-"
_MAX_SOCKET_FOLDER = 64  # a Unix socket's whole path must fit in about 100 bytes
# It waits in the background for its input to close, and so for the supervisor to end.
_SWEEPER = 'trap "" HUP INT TERM; exec 3<&0; (read _ <&3; rm -rf -- "$1") &'


@contextmanager
def private_folder() -> Iterator[Path]:
    """The folder is locked while in use, which also keeps systemd from clearing its old files."""
    parent = tempfile.gettempdir()
    parent = parent if len(os.fsencode(parent)) <= _MAX_SOCKET_FOLDER else "/tmp"
    # A lock may mean nothing to another machine that shares the parent.
    mark = f"locked-on-{socket.gethostname()}"
    _remove_abandoned(Path(parent), mark)
    made = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)
    with made as name, _locked(Path(name), fcntl.LOCK_SH):
        Path(name, mark).touch()
        yield Path(name)


@contextmanager
def swept_if_killed(folder: Path) -> Iterator[None]:
    """Cleans up after a killed follower. On node 0 the router outlives a kill, and does that."""
    theirs, ours = os.pipe()
    with open(ours, "wb"):
        with open(theirs, "rb") as source:
            subprocess.run(
                ["/bin/sh", "-c", _SWEEPER, "paceline-sweeper", folder],
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=True,
            )
        yield


def _remove_abandoned(parent: Path, mark: str) -> None:
    """Removes the folders of nodes whose processes were all killed at once."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or another user's
            if (folder / mark).exists():
                with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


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
