"""Chooses a model drafter from the settings and the checkpoints."""

from collections.abc import Container
from pathlib import Path

from paceline.cluster.planning.model_source import Hub, fetch_description, fetch_weights
from paceline.cluster.planning.settings import Settings, Speculation
from paceline.common.errors import StartupError
from paceline.common.files import read_json
from paceline.common.vocabulary import ordinary_tokens
from paceline.proto.control_pb2 import DrafterSource
from paceline.worker.config.drafters.decoders import ShadowSpec
from paceline.worker.config.drafters.registry import KINDS
from paceline.worker.config.model import ModelSpec
from paceline.worker.config.shards import locate_tensors


def choose_drafter(
    settings: Settings, folder: Path, target: ModelSpec, tensors: Container[str] | None
) -> DrafterSource:
    """Returns a source with no kind for n-grams alone. Dummy weights have no `tensors`."""
    if settings.speculate is Speculation.OFF or not settings.max_drafts:
        return DrafterSource()
    if settings.draft_model:
        return _from_its_own_folder(settings.draft_model, settings, folder, target)
    return DrafterSource(kind=_kind_in_target(settings.speculate, target, tensors))


def shadow_if_asked(settings: Settings, folder: Path, target: ModelSpec) -> ShadowSpec | None:
    """The shadow is the one drafter that can be sized, or refused, before any download."""
    asked = settings.speculate is Speculation.SELF and settings.max_drafts
    return ShadowSpec.read(folder, target) if asked else None


def fetch_drafter(settings: Settings, drafter: DrafterSource) -> dict[str, str]:
    """Fetches the weights of a drafter that has its own folder, and returns their stamps."""
    if not (settings.draft_model and drafter.folder):
        return {}
    stamps = fetch_weights(settings.draft_model, Path(drafter.folder), Hub.of(settings))
    locate_tensors(Path(drafter.folder))
    return stamps


def _kind_in_target(asked: Speculation, target: ModelSpec, tensors: Container[str] | None) -> str:
    held = [name for name, kind in KINDS.items() if kind.is_in_target(target, tensors)]
    if asked is Speculation.AUTO:
        automatic = (name for name in held if KINDS[name].is_automatic and tensors is not None)
        return next(automatic, "")
    if asked is Speculation.NGRAM:
        return ""
    if KINDS[asked].has_own_folder:
        raise StartupError(f"--speculate {asked} needs --draft-model")
    if asked not in held:
        raise StartupError(f"--speculate {asked}: the checkpoint has no {asked.upper()} head")
    return asked


def _from_its_own_folder(
    name: str, settings: Settings, targets_folder: Path, target: ModelSpec
) -> DrafterSource:
    folder = fetch_description(name, settings.draft_revision, Hub.of(settings), "--draft-revision")
    asked = settings.speculate
    config = read_json(folder / "config.json")
    found = next(each for each in KINDS.values() if each.is_in_folder(config))
    if asked not in (Speculation.AUTO, found.kind):
        raise StartupError(f"--speculate is {asked}, but --draft-model is of the kind {found.kind}")
    found.read(folder, target)  # before its weights are downloaded
    ours, theirs = ordinary_tokens(folder), ordinary_tokens(targets_folder)
    if ours and theirs and ours != theirs:
        raise StartupError("the drafter's vocabulary has other tokens than the target's")
    return DrafterSource(kind=found.kind, folder=str(folder))
