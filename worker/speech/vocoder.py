"""Turns frames of codes into a waveform.

Invariant: given `context` frames on either side, a chunk's samples are those of the whole
waveform, but for rounding. So a stream has no seams, and the vocoder needs no state.
"""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from paceline.common.errors import StartupError
from paceline.worker.config.families.higgs import CODEC_PREFIX
from paceline.worker.config.shards import again_if_touched, locate_tensors, unchanged_throughout
from paceline.worker.weights.tensors import map_tensor

_DILATIONS = (1, 3, 9)
_NAME = "acoustic_decoder"
_REACH = 3  # of a filter with 7 taps


class Vocoder:
    """The codec's decoder. A frame's audio depends on `context` frames on either side."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        layers = self._layers = CodecLayers(folder, ("quantizer.", "fc2.", f"{_NAME}."), device)
        blocks = [f"{_NAME}.block.{index}" for index in range(layers.count(f"{_NAME}.block."))]
        self._blocks: list[tuple[str, int, int]] = []  # with its stride, and its input's context
        margin = _REACH
        for block in reversed(blocks):
            stride = layers.stride(f"{block}.conv_t1")
            margin = -(-(margin + _REACH * sum(_DILATIONS)) // stride) + 1
            self._blocks.insert(0, (block, stride, margin))
        self.context = margin + _REACH

    def decode(self, frames: Tensor, before: int = 0, after: int = 0) -> Tensor:
        """Decodes `frames[time, codebooks]`, less the context, to samples of about -1 to 1."""
        layers, books = self._layers, frames.to(self._layers.device).unbind(1)
        vectors = torch.stack([layers.look_up(*each) for each in enumerate(books)]).sum(0)
        x = layers.conv(f"{_NAME}.conv1", layers.linear("fc2", vectors).T)
        for block, stride, margin in self._blocks:
            # Context that can no longer reach the chunk is dropped before it is multiplied.
            x = x[:, max(before - margin, 0) : x.shape[1] - max(after - margin, 0)]
            before, after = stride * min(before, margin), stride * min(after, margin)
            weights = layers[f"{block}.conv_t1.weight"], layers[f"{block}.conv_t1.bias"]
            x = layers.snake(f"{block}.snake1", x)
            x = functional.conv_transpose1d(x, *weights, stride, -(-stride // 2), stride % 2)
            x = layers.residual_units(block, x)
        samples = layers.conv(f"{_NAME}.conv2", layers.snake(f"{_NAME}.snake1", x))[0]
        return samples[before : len(samples) - after]


class CodecLayers:
    """The codec's weights in fp32, and the layers that its decoder and encoder share.

    Sizes and strides follow from the tensors, as the checkpoint has no config for its codec.
    """

    def __init__(self, folder: Path, parts: tuple[str, ...], device: torch.device) -> None:
        self.device = device
        prefixes = tuple(CODEC_PREFIX + part for part in parts)
        self.tensors = again_if_touched(lambda: _copy_tensors(folder, prefixes, device))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise StartupError(f"the checkpoint lacks tensor {CODEC_PREFIX}{name}")
        return self.tensors[name]

    def count(self, prefix: str) -> int:
        """Counts the numbered parts under `prefix`."""
        names = (name.removeprefix(prefix) for name in self.tensors if name.startswith(prefix))
        return len({name.partition(".")[0] for name in names})

    def stride(self, name: str) -> int:
        return self[f"{name}.weight"].shape[2] // 2

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self[f"{name}.weight"], self[f"{name}.bias"])

    def conv(self, name: str, x: Tensor, dilation: int = 1) -> Tensor:
        """Convolves `x[channels, time]`, and keeps its length."""
        weight, bias = self[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        return functional.conv1d(x, weight, bias, 1, weight.shape[2] // 2 * dilation, dilation)

    def snake(self, name: str, x: Tensor) -> Tensor:
        alpha = self[f"{name}.alpha"][0]
        return (alpha * x).sin_().square_().div_(alpha + 1e-9).add_(x)

    def residual_units(self, block: str, x: Tensor) -> Tensor:
        for number, dilation in enumerate(_DILATIONS, 1):
            unit = f"{block}.res_unit{number}"
            wide = self.conv(f"{unit}.conv1", self.snake(f"{unit}.snake1", x), dilation)
            x = self.conv(f"{unit}.conv2", self.snake(f"{unit}.snake2", wide)).add_(x)
        return x

    def codebook(self, index: int) -> Tensor:
        return self[f"quantizer.quantizers.{index}.codebook.embed"]

    def look_up(self, index: int, codes: Tensor) -> Tensor:
        name = f"quantizer.quantizers.{index}.project_out"
        return self.linear(name, self.codebook(index)[codes])


def _copy_tensors(
    folder: Path, prefixes: tuple[str, ...], device: torch.device
) -> dict[str, Tensor]:
    stored = {n: each for n, each in locate_tensors(folder).items() if n.startswith(prefixes)}
    with unchanged_throughout(stored.values()):
        return {
            name.removeprefix(CODEC_PREFIX): map_tensor(name, each).to(
                device, torch.float32, copy=True
            )
            for name, each in stored.items()
        }
