"""The folder for a node's sockets and pinned models, which no way of ending leaves for good."""

import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "paceline-"
_MAX_SOCKET_FOLDER = 64  # a Unix socket's whole path must fit in about 100 bytes
# It waits in the background for its input to close, and so for the supervisor to end.
_SWEEPER = 'trap "" HUP INT TERM; exec 3<&0; (read _ <&3; rm -rf -- "$1") &'


@contextmanager
def private_folder() -> Iterator[Path]:
    """It is locked while in use, which also keeps systemd from clearing its old files."""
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
    """For a node that has no router, which is the child that otherwise outlives a kill."""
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
    """Those of nodes whose processes were all killed at once."""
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
