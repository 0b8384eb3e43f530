from dataclasses import dataclass

from paceline.kernels.interface.backend import Backend
from paceline.worker.parallel.transport import Group
from paceline.worker.spec.model import ModelConfig
from paceline.worker.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class LoadContext:
    """What every layer is built from."""

    config: ModelConfig
    checkpoint: Checkpoint
    backend: Backend
    group: Group
