"""A checkpoint's tensors as they are stored, each checked against the config.

Invariant: every tensor is either read or set aside by name. One tensor's file pages
are mapped at a time, so loading needs little more memory than the result.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from paceline.common.errors import StartupError
from paceline.worker.config.shards import StoredTensor, unchanged_throughout

FLOATS = torch.bfloat16, torch.float16, torch.float32
# Old checkpoints store these, though they follow from the config.
_DERIVED = ("rotary_emb.inv_freq",)
# A report is a message to the supervisor, which also takes it as a sign of life.
_REPORT_SHARE, _REPORT_SECONDS = 0.001, 0.25
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


def map_tensor(name: str, stored: StoredTensor) -> Tensor:
    """Maps a tensor, which follows its file while it lives. So only copies of it may be kept."""
    if (dtype := _TYPES.get(stored.dtype)) is None:
        raise StartupError(f"tensor {name} has the unsupported type {stored.dtype}")
    with stored.shard.opened() as file:  # unlike Python's mmap, torch's keeps no descriptor open
        whole = torch.from_file(f"/dev/fd/{file.fileno()}", False, stored.end, dtype=torch.uint8)
    data = whole[stored.start :]
    return (data.clone() if stored.start % dtype.itemsize else data).view(dtype).view(stored.shape)


class TensorFiles:
    """Tensors by name, from safetensors files."""

    def __init__(
        self, files: Mapping[str, StoredTensor], progress: Callable[[float], None] = lambda _: None
    ) -> None:
        self._files, self._progress = files, progress
        self._unread = set(files)
        self._next_share = self._next_time = 0.0
        self._by_module: dict[str, list[str]] = {}
        for name in files:
            self._by_module.setdefault(name.rpartition(".")[0], []).append(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def unchanged_throughout(self) -> AbstractContextManager[None]:
        return unchanged_throughout(self._files.values())

    def read(
        self, name: str, shape: tuple[int, ...], types: Sequence[torch.dtype] = FLOATS
    ) -> Tensor:
        tensor = self.peek(name)
        self._report()
        self._unread.discard(name)
        if tensor.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        if tensor.dtype not in types:
            raise StartupError(f"tensor {name} has the unsupported type {tensor.dtype}")
        return tensor

    def peek(self, name: str) -> Tensor:
        """Maps a tensor without checking it, or counting it as read."""
        return map_tensor(name, self._stored(name))

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._stored(name).shape

    def set_aside(self, *names: str) -> None:
        """Lets these tensors go unread, if they are here."""
        self._unread.difference_update(names)

    def set_aside_modules(self, modules: Iterable[str]) -> None:
        """Lets these modules' weights go unread, with whatever scales they have."""
        for module in modules:
            self.set_aside(*self._by_module.get(module, ()))

    def finish(self, set_aside: tuple[str, ...] = ()) -> None:
        """Refuses a checkpoint that has unread tensors, but for those with these prefixes."""
        unused = sorted(
            name
            for name in self._unread
            if not (name.endswith(_DERIVED) or name.startswith(set_aside))
        )
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(f"the model has no use for tensor {unused[0]}{more}")
        self._progress(1.0)

    def _report(self) -> None:
        share, now = 1 - len(self._unread) / len(self._files), time.monotonic()
        if share >= self._next_share or now >= self._next_time:
            self._next_share, self._next_time = share + _REPORT_SHARE, now + _REPORT_SECONDS
            self._progress(share)

    def _stored(self, name: str) -> StoredTensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint lacks tensor {name}")
        return self._files[name]
