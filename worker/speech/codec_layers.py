"""The codec's weights, and the layers that its two directions share. All in fp32."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from paceline.proto.system.errors import StartupError
from paceline.worker.spec.families.higgs import CODEC_PREFIX
from paceline.worker.spec.shards import locate_tensors, unchanged_throughout
from paceline.worker.spec.stamps import again_if_touched
from paceline.worker.weights.tensors import map_tensor

DILATIONS = (1, 3, 9)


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


class CodecLayers:
    """Sizes and strides follow from the tensors, as the checkpoint has no config for its codec."""

    def __init__(self, folder: Path, parts: tuple[str, ...], device: torch.device) -> None:
        self.device = device
        prefixes = tuple(CODEC_PREFIX + part for part in parts)
        self.tensors = again_if_touched(lambda: _copy_tensors(folder, prefixes, device))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise StartupError(f"the checkpoint lacks tensor {CODEC_PREFIX}{name}")
        return self.tensors[name]

    def count(self, prefix: str) -> int:
        """Of the numbered parts under `prefix`."""
        names = (name.removeprefix(prefix) for name in self.tensors if name.startswith(prefix))
        return len({name.partition(".")[0] for name in names})

    def stride(self, name: str) -> int:
        return self[f"{name}.weight"].shape[2] // 2

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self[f"{name}.weight"], self[f"{name}.bias"])

    def conv(self, name: str, x: Tensor, dilation: int = 1) -> Tensor:
        """Over `[channels, time]`, keeping the length."""
        weight, bias = self[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        return functional.conv1d(x, weight, bias, 1, weight.shape[2] // 2 * dilation, dilation)

    def snake(self, name: str, x: Tensor) -> Tensor:
        alpha = self[f"{name}.alpha"][0]
        return (alpha * x).sin_().square_().div_(alpha + 1e-9).add_(x)

    def residual_units(self, block: str, x: Tensor) -> Tensor:
        for number, dilation in enumerate(DILATIONS, 1):
            unit = f"{block}.res_unit{number}"
            wide = self.conv(f"{unit}.conv1", self.snake(f"{unit}.snake1", x), dilation)
            x = self.conv(f"{unit}.conv2", self.snake(f"{unit}.snake2", wide)).add_(x)
        return x

    def codebook(self, index: int) -> Tensor:
        return self[f"quantizer.quantizers.{index}.codebook.embed"]

    def look_up(self, index: int, codes: Tensor) -> Tensor:
        name = f"quantizer.quantizers.{index}.project_out"
        return self.linear(name, self.codebook(index)[codes])
