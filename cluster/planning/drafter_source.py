"""Chooses a model drafter from the settings and the checkpoints."""

from pathlib import Path

from paceline.cluster.planning.model_source import fetch_description, fetch_weights
from paceline.cluster.planning.settings import LoadFormat, Settings, Speculation
from paceline.proto import control_pb2
from paceline.proto.control_pb2 import DrafterSource
from paceline.proto.model.files import read_json
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.drafters import is_dflash, read_drafter_config
from paceline.worker.spec.model import ModelConfig
from paceline.worker.spec.shards import locate_tensors


def choose_drafter(
    settings: Settings, folder: Path, target: ModelConfig, has_mtp: bool
) -> DrafterSource:
    """One of no kind stands for n-grams alone."""
    asked = settings.speculate
    if asked is Speculation.OFF or not settings.max_drafts:
        return DrafterSource()
    if not settings.draft_model:
        if asked in (Speculation.DRAFT, Speculation.DFLASH):
            raise StartupError(f"--speculate {asked} needs --draft-model")
        if asked is Speculation.MTP and not has_mtp:
            raise StartupError("--speculate mtp: the checkpoint has no MTP head")
        use_mtp = has_mtp and asked is not Speculation.NGRAM
        return DrafterSource(kind=control_pb2.DRAFTER_KIND_MTP) if use_mtp else DrafterSource()
    own = fetch_description(settings.draft_model)
    found = Speculation.DFLASH if is_dflash(own) else Speculation.DRAFT
    if asked not in (Speculation.AUTO, found):
        raise StartupError(f"--speculate is {asked}, but --draft-model is of the kind {found}")
    kinds = control_pb2.DRAFTER_KIND_MODEL, control_pb2.DRAFTER_KIND_DFLASH
    drafter = DrafterSource(kind=kinds[found is Speculation.DFLASH], folder=str(own))
    read_drafter_config(drafter, target)
    ours, theirs = (
        read_json(f / "tokenizer.json", optional=True).get("model") for f in (own, folder)
    )
    if ours and theirs and ours.get("vocab") != theirs.get("vocab"):
        raise StartupError("the drafter's vocabulary has other tokens than the target's")
    if settings.load_format is not LoadFormat.DUMMY:
        fetch_weights(settings.draft_model, own)
        locate_tensors(own)
    return drafter
