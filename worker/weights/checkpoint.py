"""Reads a checkpoint's tensors into a backend.

Invariant: every tensor is either read or set aside by name. One tensor's file pages
are mapped at a time, so loading needs little more memory than the result.
"""

import logging
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Matrix
from paceline.kernels.interface.quantization import quantize
from paceline.kernels.interface.sizes import SCALE_GROUP
from paceline.proto.system.errors import StartupError
from paceline.worker.weights.rows import Weights, join

logger = logging.getLogger(__name__)

# Old checkpoints store these, though they follow from the config.
_DERIVED = ("rotary_emb.inv_freq",)
_FLOATS = torch.bfloat16, torch.float16, torch.float32
_FP8 = torch.float8_e4m3fn


def _holds_nan(fp8: Tensor) -> bool:
    """The kernels would read its two codes as numbers."""
    if fp8.is_meta or not fp8.numel():
        return False
    return bool(fp8.view(torch.int8).max() == 0x7F or fp8.view(torch.uint8).max() == 0xFF)


class Checkpoint:
    def __init__(
        self,
        files: dict[str, Path],
        backend: Backend,
        progress: Callable[[float], None] = lambda _: None,
        *,
        int8: bool = False,
        fp8: bool = False,
    ) -> None:
        """`int8` rounds 16-bit matrices to it. `fp8` is whether the config allows FP8 ones."""
        self._backend, self._int8, self._fp8 = backend, int8, fp8
        self._progress = progress
        self._files = files
        self._unread = set(self._files)
        self._rounded = False
        self.weight_bytes = 0

    def first_of(self, names: Sequence[str]) -> str:
        """Of a tensor's possible names, the one that it has here."""
        return next((name for name in names if name in self._files), names[0])

    def vector(self, name: str, *shape: int) -> Tensor:
        """Small weights, which stay in fp32."""
        vector = self.read(name, shape).to(self._backend.device, torch.float32, copy=True)
        self.weight_bytes += vector.nbytes
        return vector

    def matrix(self, parts: dict[str, int], inputs: int, *, gated: bool = False) -> Matrix:
        """Joins the named tensors, each with its number of outputs, into one matrix."""
        return self.pack(join(self._read_all(parts, inputs)), gated)

    def matrices(self, parts: dict[str, int], inputs: int) -> list[Matrix]:
        """Like `matrix`, but cut wherever FP8 and 16-bit tensors meet."""
        runs = groupby(self._read_all(parts, inputs), lambda part: part.scales is None)
        return [self.pack(join(list(run))) for _, run in runs]

    def router(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Never rounded to int8: it is small, and an error in it changes a row's experts."""
        return self._pack_as_it_is(self.weights(name, (outputs, inputs)), False)

    def part(
        self, name: str, shape: tuple[int, ...], keep: range, *, gated: bool = False
    ) -> Matrix:
        """Some matrices of a stack, or some rows of a matrix. The rest is never touched."""
        kept = self.weights(name, shape).select(lambda rows: rows[keep.start : keep.stop])
        return self.pack(kept, gated)

    def stack(self, patterns: Sequence[str], shape: tuple[int, ...], keep: range) -> Matrix:
        """Like `part`, for matrices stored one by one. Two patterns are a gate and its up."""
        kept = []
        for index in range(shape[0]):
            parts = [self.weights(pattern.format(index), shape[1:]) for pattern in patterns]
            if index in keep:
                kept.append(join(parts))
        return self.pack(join(kept, torch.stack), len(patterns) == 2)

    def weights(self, name: str, shape: tuple[int, ...]) -> Weights:
        values = self.read(name, shape, (*_FLOATS, _FP8) if self._fp8 else _FLOATS)
        if values.dtype is not _FP8:
            return Weights(name, values)
        # A scale covers a square block, and the backends want one for each of its rows.
        blocks = (*shape[:-2], *(-(-size // SCALE_GROUP) for size in shape[-2:]))
        scales = self.read(f"{name}_scale_inv", blocks).float()
        if not scales.isfinite().all():
            raise StartupError(f"tensor {name}_scale_inv is not finite")
        scales = scales.repeat_interleave(SCALE_GROUP, -2)
        return Weights(name, values, scales[..., : shape[-2], :].contiguous())

    def ignore_copy(self, name: str, original: str, shape: tuple[int, ...]) -> None:
        if name in self._files and not self.read(name, shape).equal(self.read(original, shape)):
            raise StartupError(f"config.json ties {name} to {original}, but the two differ")

    def finish(self, set_aside: tuple[str, ...] = ()) -> None:
        unused = sorted(
            name
            for name in self._unread
            if not (name.endswith(_DERIVED) or name.startswith(set_aside))
        )
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(f"the model has no use for tensor {unused[0]}{more}")
        if self._rounded:
            logger.warning("the checkpoint's fp32 weights were rounded to bf16")
            self._rounded = False
        self._progress(1.0)

    def read(
        self, name: str, shape: tuple[int, ...], types: Sequence[torch.dtype] = _FLOATS
    ) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint lacks tensor {name}")
        self._progress(1 - len(self._unread) / len(self._files))
        self._unread.discard(name)
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        if tensor.dtype not in types:
            raise StartupError(f"tensor {name} has the unsupported type {tensor.dtype}")
        return tensor

    def pack(self, weights: Weights, gated: bool = False) -> Matrix:
        if self._int8 and weights.scales is None:
            weights = Weights(weights.name, *quantize(weights.values, self._backend.device))
        return self._pack_as_it_is(weights, gated)

    def _read_all(self, parts: dict[str, int], inputs: int) -> list[Weights]:
        return [self.weights(name, (outputs, inputs)) for name, outputs in parts.items()]

    def _pack_as_it_is(self, weights: Weights, gated: bool) -> Matrix:
        values = weights.values
        if values.dtype is torch.float32:
            values, self._rounded = values.bfloat16(), True
        if values.dtype is _FP8 and _holds_nan(values):
            raise StartupError(f"tensor {weights.name}, or one joined to it, holds NaN")
        matrix = self._backend.pack(values, weights.scales, gated=gated)
        self.weight_bytes += matrix.nbytes
        return matrix
