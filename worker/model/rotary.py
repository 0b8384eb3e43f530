import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.worker.spec.rope import RopeSpec


class Rotary:
    """Turns positions into the rotation that `Backend.attention` takes."""

    def __init__(self, spec: RopeSpec, backend: Backend) -> None:
        self._backend, self._amplitude = backend, spec.amplitude
        self._frequencies = torch.tensor(spec.frequencies, device=backend.device)

    def __call__(self, positions: Tensor) -> Tensor:
        rotation = self._backend.rotation(positions, self._frequencies)
        return rotation if self._amplitude == 1 else rotation.mul_(self._amplitude)
