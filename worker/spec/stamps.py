"""Tells whether a file is still the one that was seen before, as a rule without reading it.

A stamp includes the change time, which the kernel sets at every write and no program sets back.
A touch, a chmod or a new download moves it too, so the file's digest has the last word.
"""

import gc
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

from paceline.proto.system.errors import ModelChanged, StartupError

_ABSENT = "absent"
_PIECE_BYTES, _HASHING_THREADS = 8 << 20, 16
_MOST_REMEMBERED_DIGESTS, _MOST_READS = 4096, 3

T = TypeVar("T")


@dataclass(frozen=True)
class FileVersion:
    """A file as it once was."""

    path: str
    stamp: str
    digest: str = ""  # of every byte, if that has been paid for

    @classmethod
    def now(cls, path: Path) -> Self:
        return cls(str(path), stamp_of(path))

    @property
    def size(self) -> int:
        """-1 if it was absent."""
        return -1 if self.stamp == _ABSENT else int(self.stamp.split()[1])

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """That version, or ModelChanged."""
        require_unchanged({self.path: self.stamp})
        try:
            with Path(self.path).open("rb") as file:
                _require_stamp(self.path, stamp_of(file.fileno()), self.stamp)
                yield file
        except OSError as error:
            raise StartupError(f"cannot read {self.path}: {error.strerror}") from None

    def hashed(self) -> Self:
        return replace(self, digest=_hash(self))

    def renewed(self) -> Self:
        """With the file's present stamp, if the digest shows that its bytes are the same."""
        present = self.now(Path(self.path))
        if not self.digest or present.stamp == self.stamp or present.size != self.size:
            return self
        return present.hashed() if _hash(present) == self.digest else self


def stamp_of(file: Path | int) -> str:
    """Of a path or a descriptor."""
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return _ABSENT
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def stamp_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {str(folder / name): stamp_of(folder / name) for name in names}


def require_unchanged(stamps: Mapping[str, str]) -> None:
    for path, stamp in sorted(stamps.items()):
        _require_stamp(path, stamp_of(Path(path)), stamp)


def again_if_touched(read: Callable[[], T]) -> T:
    """Bytes that were read while a stamp moved cannot be trusted, but a second reading can.

    `read` must look its files up afresh, so that it fails at once if their bytes have changed.
    """
    for _ in range(_MOST_READS - 1):
        with suppress(ModelChanged):
            return read()
        gc.collect()  # or half a model could stay in memory beside the next
    return read()


def _require_stamp(path: str, found: str, expected: str) -> None:
    if found != expected:
        what = "has been removed" if found == _ABSENT else "has changed"
        raise ModelChanged(
            f"{path} {what} since the server started, and replies must not go on with other "
            "weights; start the server again"
        )


@lru_cache(_MOST_REMEMBERED_DIGESTS)
def _hash(version: FileVersion) -> str:
    with version.opened() as file, ThreadPoolExecutor(_HASHING_THREADS) as pool:
        starts = range(0, os.fstat(file.fileno()).st_size, _PIECE_BYTES)
        pieces = b"".join(pool.map(partial(_hash_piece, file.fileno()), starts))
    require_unchanged({version.path: version.stamp})
    return hashlib.sha256(pieces).hexdigest()


def _hash_piece(descriptor: int, start: int) -> bytes:
    return hashlib.sha256(os.pread(descriptor, _PIECE_BYTES, start)).digest()
