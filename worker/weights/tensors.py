"""A checkpoint's tensors as they are stored, each checked against the config.

Invariant: every tensor is either read or set aside by name. One tensor's file pages
are mapped at a time, so loading needs little more memory than the result.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from paceline.proto.system.errors import StartupError

FLOATS = torch.bfloat16, torch.float16, torch.float32
# Old checkpoints store these, though they follow from the config.
_DERIVED = ("rotary_emb.inv_freq",)


class TensorFiles:
    """Tensors by name, from safetensors files."""

    def __init__(
        self, files: dict[str, Path], progress: Callable[[float], None] = lambda _: None
    ) -> None:
        self._files, self._progress = files, progress
        self._unread = set(files)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def read(
        self, name: str, shape: tuple[int, ...], types: Sequence[torch.dtype] = FLOATS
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

    def finish(self, set_aside: tuple[str, ...] = ()) -> None:
        unused = sorted(
            name
            for name in self._unread
            if not (name.endswith(_DERIVED) or name.startswith(set_aside))
        )
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(f"the model has no use for tensor {unused[0]}{more}")
        self._progress(1.0)
