"""What every layer is built from."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Norm
from paceline.worker.config.model import ModelSpec
from paceline.worker.config.rope import RopeSpec
from paceline.worker.layers.caches import Caches
from paceline.worker.parallel.dispatch import Dispatcher
from paceline.worker.weights.checkpoint import Checkpoint


class Rotary:
    """Turns positions into the rotation that `Backend.attention` takes."""

    def __init__(self, spec: RopeSpec, backend: Backend) -> None:
        self._backend, self._amplitude = backend, spec.amplitude
        self._frequencies = torch.tensor(spec.frequencies, device=backend.device)

    def __call__(self, positions: Tensor) -> Tensor:
        rotation = self._backend.rotation(positions, self._frequencies)
        return rotation if self._amplitude == 1 else rotation.mul_(self._amplitude)


@dataclass(frozen=True)
class LoadContext:
    """What every layer is built from."""

    model: ModelSpec
    checkpoint: Checkpoint
    backend: Backend
    dispatcher: Dispatcher
    caches: Caches
    _rotaries: dict[RopeSpec, Rotary] = field(default_factory=dict)

    def rotary(self, spec: RopeSpec) -> Rotary:
        """Layers that rotate alike share one, so that a pass works out its angles once."""
        if spec not in self._rotaries:
            self._rotaries[spec] = Rotary(spec, self.backend)
        return self._rotaries[spec]


def load_norm(load: LoadContext, name: str) -> Norm:
    """Over the hidden size."""
    weight = load.checkpoint.vector(name, load.model.hidden_size)
    return Norm(weight + load.model.norm_offset, load.model.norm_epsilon)
