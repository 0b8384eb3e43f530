"""Random weights of a model's shapes, for timing it without its files."""

import re
import zlib
from dataclasses import replace

import torch
from torch import Tensor

from paceline.kernels.interface.weights import Weights, stand_in
from paceline.worker.config.stored.format import StoredFormat
from paceline.worker.weights.readers.reader import Reader, Wanted, read_floats
from paceline.worker.weights.tensors import TensorFiles

_PART = re.compile(r"layers\.(?P<layer>\d+)\.(?P<part>\w+_attn|mlp|mlp\.shared_\w+)\.\w+\.weight")
_NEVER_QUANTISED = re.compile(r"embed|head|router|gate\.weight|in_proj_[ab]")


class DummyTensors(TensorFiles):
    """Each tensor is seeded by its name, so that any number of ranks holds the same model."""

    def __init__(self, device: torch.device) -> None:
        super().__init__({})
        self._device = device

    def read(self, name: str, shape: tuple[int, ...], types: object = None) -> Tensor:
        weights = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        if name.endswith((".bias", "_proj_bias")):
            return weights.zero_()
        if len(shape) == 1:
            return weights.fill_(1)
        # Layers add little to a token's embedding, so rows stay unlike and spread over the experts.
        bound = 1.0 if "embed" in name else 0.5 * shape[-1] ** -0.5
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return weights.uniform_(-bound, bound, generator=generator)


def dummy_reader(stored: StoredFormat | None) -> Reader:
    """Quantises what a published checkpoint of that format would have."""

    def read(wanted: Wanted) -> Weights:
        if len(wanted.shape) > 2:
            one = read(replace(wanted, shape=wanted.shape[1:], keep=slice(None)))
            return _rolled(one, range(wanted.shape[0])[wanted.keep])
        weights = read_floats(wanted)
        if not stored or _NEVER_QUANTISED.search(wanted.name):
            return weights
        found = _PART.search(wanted.name)
        kind = stored.format_of(int(found["layer"]), found["part"]) if found else stored.held_as
        return stand_in(weights.values, kind) if kind and kind.group else weights

    return read


def _rolled(matrix: Weights, shifts: range) -> Weights:
    """Stacks copies, each with its rows moved round, as drawing them all would take minutes."""
    _, rows, _ = matrix.shape
    order = (torch.tensor(shifts)[:, None] + torch.arange(rows)) % rows
    return matrix.select(lambda each: each[order.to(each.device)])
