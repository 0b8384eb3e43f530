"""Builds a rank's share of the model, and whatever it holds of a model drafter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from paceline.common.errors import StartupError
from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import ExpertBalancing, Launch
from paceline.worker.balancing.balancer import Balancer
from paceline.worker.balancing.load import ChoicesByPlace, EveryChoiceOnEveryRank, ExpertLoad
from paceline.worker.balancing.places import FixedPlaces, MovableLayers
from paceline.worker.config.drafters.decoders import DraftModelSpec, MtpSpec, ShadowSpec
from paceline.worker.config.drafters.dflash import DflashSpec, DsparkSpec
from paceline.worker.config.drafters.drafter import DrafterSpec
from paceline.worker.config.drafters.eagle3 import Eagle3Spec
from paceline.worker.config.drafters.registry import read_drafter
from paceline.worker.config.layers import ExpertsSpec
from paceline.worker.config.model import ModelSpec
from paceline.worker.config.shards import again_if_touched, locate_tensors
from paceline.worker.layers.batch import Batch
from paceline.worker.layers.caches import Caches
from paceline.worker.layers.load_context import LoadContext
from paceline.worker.model.decoder import Decoder, DecoderParts, HiddenStateHook
from paceline.worker.model.routed_experts import RoutingLog
from paceline.worker.model.vocabulary import load_text_vocabulary
from paceline.worker.parallel.dispatch import Alone, Dispatcher
from paceline.worker.runtime.model_drafter import ModelDrafter
from paceline.worker.speculation.drafters.dflash import Dflash, Dspark
from paceline.worker.speculation.drafters.stepwise import DraftModel, Eagle3, Mtp
from paceline.worker.speech.vocabulary import load_speech_vocabulary
from paceline.worker.weights.checkpoint import Checkpoint
from paceline.worker.weights.dummy import DummyTensors, dummy_reader
from paceline.worker.weights.readers.registry import reader_for
from paceline.worker.weights.tensors import TensorFiles

_DRAFTERS: dict[type[DrafterSpec], Callable[[LoadContext, Any, DecoderParts], ModelDrafter]] = {
    DflashSpec: Dflash,
    DraftModelSpec: DraftModel,
    DsparkSpec: Dspark,
    Eagle3Spec: Eagle3,
    MtpSpec: Mtp,
}


class Loaded(NamedTuple):
    """A rank's model, and its drafter or its shadow."""

    model: Decoder
    drafter: ModelDrafter | None
    weight_bytes: int  # of all three
    shadow: Decoder | None = None


@dataclass(frozen=True)
class _IdleHook:
    """Taps what the first member's drafter does, since taps decide which rows a pass keeps."""

    tapped_layers: tuple[int, ...]

    def observe(self, batch: Batch, features: list[Tensor]) -> None:
        pass


def load_model(
    launch: Launch,
    spec: ModelSpec,
    backend: Backend,
    dispatcher: Dispatcher,
    progress: Callable[[float], None] = lambda _: None,
    checkpoint_type: type[Checkpoint] = Checkpoint,
) -> Loaded:
    def load() -> Loaded:
        # Both are found first, so that a drafter that has changed costs no load of the model.
        ours = _open(launch, launch.model.folder, spec, backend, checkpoint_type, progress)
        described, its_own = read_drafter(launch.drafter, spec), None
        if described and described.has_own_folder and dispatcher.placement.member == 0:
            with _blaming_the_drafter():
                folder = launch.drafter.folder
                its_own = _open(launch, folder, described.model, backend, checkpoint_type)
        context = LoadContext(spec, ours, backend, dispatcher, Caches(backend, launch.limits))
        return _build(launch, context, described, its_own)

    return again_if_touched(load)


def _build(
    launch: Launch, load: LoadContext, described: DrafterSpec | None, its_own: Checkpoint | None
) -> Loaded:
    spec, checkpoint = load.model, load.checkpoint
    load_vocabulary = load_speech_vocabulary if spec.codebooks else load_text_vocabulary
    drafter, shadow, drafter_bytes = None, None, 0
    hook: HiddenStateHook | None = None
    movable = None  # Only the target's experts move.
    if launch.limits.HasField("balancing"):
        places = launch.limits.balancing.places
        movable = MovableLayers(load.backend, load.dispatcher.placement, spec.experts, places)
    with checkpoint.tensors.unchanged_throughout():
        parts = DecoderParts.load(replace(load, movable=movable), load_vocabulary(load))
        if isinstance(described, ShadowSpec):
            rounded = replace(load, checkpoint=checkpoint.all_in(described.model.weights.of_layers))
            vocabulary = load_text_vocabulary(rounded, lent=parts.embedder.table)
            shadow = Decoder(rounded, DecoderParts.load(rounded, vocabulary))
            drafter_bytes = rounded.checkpoint.weight_bytes
        elif described and (its_own or not described.has_own_folder):
            hook = drafter = _load_drafter(described, its_own, load, parts)
            drafter_bytes = its_own.weight_bytes if its_own else 0
        elif isinstance(described, DflashSpec | Eagle3Spec):
            hook = _IdleHook(described.tapped_layers)
    checkpoint.finish(spec.unused)
    model = _target(launch, replace(load, movable=movable), parts, hook)
    return Loaded(model, drafter, checkpoint.weight_bytes + drafter_bytes, shadow)


def _target(
    launch: Launch, load: LoadContext, parts: DecoderParts, hook: HiddenStateHook | None
) -> Decoder:
    expert_load, routing_log = _expert_load(load, launch.limits.balancing), None
    if launch.model.HasField("routed_experts"):
        routing_log = RoutingLog(load.backend, launch.model.routed_experts, launch.limits)
    return Decoder(load, parts, hook=hook, expert_load=expert_load, routing_log=routing_log)


def _expert_load(load: LoadContext, schedule: ExpertBalancing) -> ExpertLoad | None:
    """Rank 0 counts for the metrics. The other ranks count only if experts move."""
    backend, dispatcher, spec = load.backend, load.dispatcher, load.model
    placement = dispatcher.placement
    if load.movable:
        layers, log_steps = load.movable.layers, 0 if placement.rank else schedule.log_steps
        balancer = Balancer(backend, dispatcher.transport, placement, layers, schedule)
        return ExpertLoad(backend, ChoicesByPlace(backend, placement, layers), balancer, log_steps)
    if placement.rank or not spec.experts:
        return None
    if placement.slices_experts or placement.ranks == 1:
        return ExpertLoad(backend, EveryChoiceOnEveryRank(backend, placement.ranks, spec.experts))
    fixed = [FixedPlaces(each.experts) for each in spec.blocks if isinstance(each, ExpertsSpec)]
    return ExpertLoad(backend, ChoicesByPlace(backend, placement, fixed))


def _open(
    launch: Launch,
    folder: str,
    spec: ModelSpec,
    backend: Backend,
    kind: type[Checkpoint],
    progress: Callable[[float], None] = lambda _: None,
) -> Checkpoint:
    stored, rounding = spec.weights.stored, spec.weights.rounding
    if launch.model.dummy:
        return kind(DummyTensors(backend.device), dummy_reader(stored), rounding, backend)
    tensors = TensorFiles(locate_tensors(Path(folder)), progress)
    return kind(tensors, reader_for(stored), rounding, backend)


def _load_drafter(
    spec: DrafterSpec, its_own: Checkpoint | None, targets: LoadContext, target: DecoderParts
) -> ModelDrafter:
    """One from the target's checkpoint is split over the ranks as the target is."""
    checkpoint, caches = its_own or targets.checkpoint, targets.caches.for_drafter()
    dispatcher = Alone() if its_own else targets.dispatcher
    load = replace(
        targets, model=spec.model, checkpoint=checkpoint, dispatcher=dispatcher, caches=caches
    )
    with _blaming_the_drafter() if its_own else nullcontext():
        with checkpoint.tensors.unchanged_throughout():
            drafter = _DRAFTERS[type(spec)](load, spec, target)
        checkpoint.finish(spec.model.unused)
    return drafter


@contextmanager
def _blaming_the_drafter() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise type(error)(f"in the drafter, {error}") from None
