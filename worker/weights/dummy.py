"""Random weights of a model's shapes, for timing it without its files."""

import re
import zlib

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.quantization import quantize
from paceline.worker.weights.checkpoint import Checkpoint
from paceline.worker.weights.rows import Weights

_NEVER_FP8 = re.compile(r"embed|head|router|gate\.weight|in_proj_[ab]")


class DummyCheckpoint(Checkpoint):
    """Seeded by name, so that any number of ranks holds the same model."""

    def __init__(self, backend: Backend, *, int8: bool = False, fp8: bool = False) -> None:
        super().__init__({}, backend, int8=int8, fp8=fp8)

    def weights(self, name: str, shape: tuple[int, ...]) -> Weights:
        values = self.read(name, shape)
        if not self._fp8 or _NEVER_FP8.search(name):
            return Weights(name, values)
        values, scales = quantize(values, self._backend.device)
        return Weights(name, values.half().to(torch.float8_e4m3fn), scales)

    def read(self, name: str, shape: tuple[int, ...], types: object = None) -> Tensor:
        device = self._backend.device
        weights = torch.empty(shape, dtype=torch.bfloat16, device=device)
        if len(shape) == 1:
            return weights.fill_(1)
        # Layers add little to a token's embedding, so rows stay unlike and spread over the experts.
        bound = 1.0 if "embed" in name else 0.5 * shape[-1] ** -0.5
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return weights.uniform_(-bound, bound, generator=generator)
