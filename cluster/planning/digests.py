"""The digests of weight files, which are kept on disk so that each file is read for one once."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from paceline.worker.spec.shards import find_shards
from paceline.worker.spec.stamps import FileVersion, again_if_touched

logger = logging.getLogger(__name__)

_LEAST_KEPT_BYTES = 16 << 20  # a smaller file is hashed sooner than the cache is found
_MOST_KEPT = 4096
_DIGEST_CHARACTERS = 64


def weight_digests(folder: Path) -> list[str]:
    """Of every byte of each shard, in order of name."""
    return [shard.digest for _, shard in sorted(hashed_shards(folder).items())]


def hashed_shards(folder: Path) -> dict[str, FileVersion]:
    """As `find_shards`, each with its digest."""

    def read() -> dict[str, FileVersion]:
        shards = find_shards(folder).items()
        return {name: replace(each, digest=each.digest or _digest(each)) for name, each in shards}

    return again_if_touched(read)


def _digest(shard: FileVersion) -> str:
    if shard.size < _LEAST_KEPT_BYTES:
        return shard.hashed().digest
    from huggingface_hub import constants  # slow to import

    # Any write changes the stamp, and so the entry's name.
    name = hashlib.sha256(repr((shard.path, shard.stamp)).encode()).hexdigest()
    entry = Path(constants.HF_ASSETS_CACHE, "paceline", "digests", name)
    if len(digest := _read(entry)) != _DIGEST_CHARACTERS:
        logger.info("hashing weights", extra={"file": shard.path})
        _keep(entry, digest := shard.hashed().digest)
    return digest


def _read(entry: Path) -> str:
    try:
        return entry.read_text("ascii")
    except (OSError, ValueError):
        return ""


def _keep(entry: Path, digest: str) -> None:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(digest)
        by_age = sorted(entry.parent.iterdir(), key=lambda each: each.stat().st_mtime)
        for old in by_age[:-_MOST_KEPT]:
            old.unlink(missing_ok=True)
    except OSError as error:
        logger.warning("every start will hash the weights, as HF_ASSETS_CACHE failed: %s", error)
