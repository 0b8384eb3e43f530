"""Rounding 16-bit weights to a format with scales, and reading them back."""

import torch
from torch import Tensor

from paceline.kernels.interface.formats import FP8, INT8, WeightFormat
from paceline.kernels.interface.weights import Weights

_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 25}  # weights at a time: on a CPU, what fits its cache


def _to_int8(weights: Tensor, device: torch.device) -> Weights:
    inputs, rows = weights.shape[-1], weights.flatten(0, -2)
    groups = INT8.groups(inputs)
    values = torch.empty(rows.shape, dtype=torch.int8, device=device)
    scales = torch.empty(len(rows), groups, device=device)
    step = max(_CHUNK.get(device.type, rows.numel()) // inputs, 1)
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        chunk = rows[part].to(device, torch.float32, copy=True)
        if inputs % INT8.group:
            chunk = torch.nn.functional.pad(chunk, (0, -inputs % INT8.group))
        chunk = chunk.view(-1, groups, INT8.group)
        scales[part] = chunk.abs().amax(2).clamp_min(1e-30) / 127
        values[part] = chunk.div_(scales[part, :, None]).round_().flatten(1)[:, :inputs]
    return Weights(INT8, values.view(weights.shape), scales.view(*weights.shape[:-1], groups))


def _to_fp8(weights: Tensor, device: torch.device) -> Weights:
    """By way of int8, which is too coarse for anything but dummy weights."""
    steps = _to_int8(weights, device)
    return Weights(FP8, steps.values.half().to(torch.float8_e4m3fn), steps.scales)


_ROUNDERS = {INT8: _to_int8, FP8: _to_fp8}


def quantize(weights: Tensor, target: WeightFormat, device: torch.device) -> Weights:
    """A row's result depends on that row alone, so not on how ranks split them."""
    return _ROUNDERS[target](weights, device)


def dequantize(weights: Weights) -> Tensor:
    """In fp32."""
    if weights.scales is None:
        return weights.values.float()
    scales = weights.scales.repeat_interleave(weights.format.group, -1)
    return weights.values.float() * scales[..., : weights.values.shape[-1]]
