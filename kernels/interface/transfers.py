"""Moves small arrays between the host and a device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

_TYPES = {"i4": torch.int32, "i8": torch.int64, "f4": torch.float32}
_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that has less


class Download(Protocol):
    """A copy to the host that may not have arrived."""

    def ready(self) -> bool:
        """Says whether `get` would return at once."""

    def get(self) -> list[Array]: ...


class Transfers(Protocol):
    """The part of a Backend that moves arrays, and orders them with its kernels."""

    device: torch.device

    def upload(self, arrays: Sequence[Array], into: Tensor | None = None) -> list[Tensor]:
        """Copies the arrays at once, to the start of `into` if given. They must not change."""

    def download(self, tensors: Sequence[Tensor]) -> Download:
        """Starts a copy, behind the kernels launched so far, and does not wait for it."""

    def queueing(self) -> AbstractContextManager[None]:
        """Inside it kernels may run late, though never later than torch's next operation."""


class InOrder:
    """The `queueing` of a backend whose kernels always run in order with torch's operations."""

    def queueing(self) -> AbstractContextManager[None]:
        return nullcontext()


def _offsets(arrays: Sequence[Array]) -> list[int]:
    return [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]


def packed_bytes(arrays: Sequence[Array]) -> int:
    return _offsets(arrays)[-1]


def write_packed(arrays: Sequence[Array], buffer: Tensor) -> None:
    raw = buffer.numpy()
    for array, offset in zip(arrays, _offsets(arrays), strict=False):
        raw[offset : offset + array.nbytes] = array.ravel().view("u1")


def as_views(arrays: Sequence[Array], buffer: Tensor) -> list[Tensor]:
    return [
        buffer[offset : offset + array.nbytes].view(_TYPES[array.dtype.str[1:]]).view(array.shape)
        for array, offset in zip(arrays, _offsets(arrays), strict=False)
    ]


class Arrived:
    """A download of tensors that are on the host already."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def ready(self) -> bool:
        return True

    def get(self) -> list[Array]:
        return [tensor.numpy() for tensor in self._tensors]


class HostTransfers:
    """The transfers of a backend whose kernels run on the host, and so need no copies."""

    device = torch.device("cpu")

    def upload(self, arrays: Sequence[Array], into: Tensor | None = None) -> list[Tensor]:
        if into is None:
            return [torch.from_numpy(array) for array in arrays]
        write_packed(arrays, into)
        return as_views(arrays, into)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return Arrived(tensors)
