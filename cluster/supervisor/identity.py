"""What nodes must share for their ranks to give the same bits, and how they differ if not."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

from paceline.cluster.planning.digests import weight_digests
from paceline.cluster.planning.settings import Settings
from paceline.kernels.cpu import _native
from paceline.proto.control_pb2 import Launch


def identity_of(rank: Launch, settings: Settings) -> dict[str, str]:
    dummy, drafter = rank.model.dummy, rank.drafter
    drafts = drafter.kind or "none"
    if drafter.folder:
        drafts += f" {model_identity(Path(drafter.folder), dummy)}"
    return {
        "build": f"{version('paceline')} {_digest(_build_parts())}, torch {version('torch')}",
        "model": model_identity(Path(rank.model.folder), dummy),
        "drafter": drafts,
        "--device": "cuda" if rank.rank.HasField("gpu") else "cpu",
        "GPU": rank.rank.gpu.name or "none",
        "--enforce-eager": str(rank.rank.enforce_eager and rank.rank.HasField("gpu")),
        "--hf-overrides": json.dumps(settings.hf_overrides, sort_keys=True),
        "--nodes": str(settings.nodes),
        "--quantization": settings.quantization,
        "--ranks": str(rank.limits.ranks),
    }


def model_identity(folder: Path, dummy: bool) -> str:
    return _digest(_model_parts(folder, dummy))


def difference(leader: Mapping[str, str], follower: Mapping[str, str]) -> str:
    return "; ".join(
        f"its {name} is {follower.get(name)!s:.100}, but the leader's is {value}"
        for name, value in leader.items()
        if follower.get(name) != value
    )


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:12]


def _build_parts() -> Iterator[bytes]:
    """Sources, as two compilations of one release differ in their bytes."""
    yield _native.SOURCE_DIGEST.encode()
    root = Path(__file__).parents[2]
    yield (root / "__init__.py").read_bytes()
    for package in ("cluster", "kernels", "proto", "router", "worker"):
        for path in sorted((root / package).rglob("*.py")):
            yield path.read_bytes()


def _model_parts(folder: Path, dummy: bool) -> Iterator[bytes]:
    """Every byte, as stamps mean nothing on another machine."""
    yield (folder / "config.json").read_bytes()
    yield from map(str.encode, () if dummy else weight_digests(folder))
