"""Builds a rank's share of the model, and its own copy of any model drafter."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import DRAFTER_KIND_MTP, Launch
from paceline.proto.system.errors import StartupError
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.expert_load import ExpertLoad
from paceline.worker.model.load_context import LoadContext
from paceline.worker.parallel.transport import Group
from paceline.worker.runtime.model_drafter import ModelDrafter
from paceline.worker.spec.drafters import read_drafter_config
from paceline.worker.spec.model import ExpertMlp, ModelConfig
from paceline.worker.spec.shards import locate_tensors
from paceline.worker.speculation.drafters.dflash import Dflash
from paceline.worker.speculation.drafters.stepwise import DraftModel, Mtp
from paceline.worker.speech.decoder import SpeechDecoder
from paceline.worker.weights.checkpoint import Checkpoint
from paceline.worker.weights.dummy import DummyCheckpoint


def load_model(
    launch: Launch,
    config: ModelConfig,
    backend: Backend,
    group: Group,
    progress: Callable[[float], None] = lambda _: None,
) -> tuple[Decoder, ModelDrafter | None, int]:
    """Also returns the bytes of their weights."""
    checkpoint = _open(launch, launch.model.folder, config, backend, progress)
    load = LoadContext(config, checkpoint, backend, group)
    model, other_bytes = (SpeechDecoder if config.codebooks else Decoder)(load), 0
    drafter: ModelDrafter | None = None
    if launch.drafter.kind == DRAFTER_KIND_MTP:
        alone = replace(
            load, config=read_drafter_config(launch.drafter, config).model, group=Group()
        )
        drafter = Mtp(alone, model, model.whole_head(load))
        load.checkpoint.finish(tuple(each for each in config.unused if each != "mtp."))
    elif launch.drafter.kind:
        drafter, other_bytes = _load_drafter(launch, load, model)
    load.checkpoint.finish(config.unused)
    limits = launch.limits
    model.allocate_states(limits.max_num_seqs + limits.snapshots, limits.max_drafts)
    model.observer = drafter
    if group.rank == 0 and isinstance(config.mlp, ExpertMlp):
        model.expert_load = ExpertLoad(backend, group, config.mlp.experts)
    return model, drafter, load.checkpoint.weight_bytes + other_bytes


def _open(
    launch: Launch,
    folder: str,
    config: ModelConfig,
    backend: Backend,
    progress: Callable[[float], None] = lambda _: None,
) -> Checkpoint:
    if launch.model.dummy:
        return DummyCheckpoint(backend, int8=config.int8, fp8=config.fp8)
    files = locate_tensors(Path(folder))
    return Checkpoint(files, backend, progress, int8=config.int8, fp8=config.fp8)


def _load_drafter(
    launch: Launch, target_load: LoadContext, target: Decoder
) -> tuple[ModelDrafter, int]:
    config = read_drafter_config(launch.drafter, target.config)
    checkpoint = _open(launch, launch.drafter.folder, config.model, target.backend)
    load = LoadContext(config.model, checkpoint, target.backend, Group())
    drafter: ModelDrafter
    try:
        if config.dflash:
            head = target.whole_head(target_load)
            drafter = Dflash(load, config.dflash, target, head, launch.limits.max_num_seqs)
        else:
            drafter = DraftModel(load, launch.limits)
        checkpoint.finish(config.model.unused)
    except StartupError as error:
        raise StartupError(f"in the drafter, {error}") from None
    return drafter, checkpoint.weight_bytes
