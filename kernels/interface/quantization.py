"""8-bit weights: int8 or FP8 (E4M3), with an fp32 scale for each SCALE_GROUP inputs of a row."""

import torch
from torch import Tensor

from paceline.kernels.interface.sizes import SCALE_GROUP

_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 25}  # weights at a time: on a CPU, what fits its cache


def quantize(weights: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Rounds to int8. A row's result depends on that row alone, so not on how ranks split them."""
    inputs, rows = weights.shape[-1], weights.flatten(0, -2)
    groups = -(-inputs // SCALE_GROUP)
    values = torch.empty(rows.shape, dtype=torch.int8, device=device)
    scales = torch.empty(len(rows), groups, device=device)
    step = max(_CHUNK.get(device.type, rows.numel()) // inputs, 1)
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        chunk = rows[part].to(device, torch.float32, copy=True)
        if inputs % SCALE_GROUP:
            chunk = torch.nn.functional.pad(chunk, (0, -inputs % SCALE_GROUP))
        chunk = chunk.view(-1, groups, SCALE_GROUP)
        scales[part] = chunk.abs().amax(2).clamp_min(1e-30) / 127
        values[part] = chunk.div_(scales[part, :, None]).round_().flatten(1)[:, :inputs]
    return values.view(weights.shape), scales.view(*weights.shape[:-1], groups)


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales.repeat_interleave(SCALE_GROUP, -1)[..., : values.shape[-1]]
