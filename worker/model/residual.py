from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from paceline.kernels.interface.backend import Backend, Norm


class Residual:
    """The rows' running sum.

    An addition waits until the sum is next read. If that is by a norm, a GPU does both at once.
    """

    def __init__(self, backend: Backend, values: Tensor) -> None:
        self._backend, self._values = backend, values
        self._addition: Callable[[Norm | None], Tensor] | None = None

    def add(self, operation: Callable[..., Tensor], *arguments: Any) -> None:
        """`operation` is one of the backend's `add_` methods. Its tensors must not change."""
        self._addition = partial(operation, self.values(), *arguments)

    def values(self) -> Tensor:
        """Later additions overwrite them."""
        addition, self._addition = self._addition, None
        return addition(None) if addition else self._values

    def select(self, rows: Callable[[Tensor], Tensor]) -> None:
        self._values = rows(self.values())

    def normed(self, norm: Norm) -> Tensor:
        addition, self._addition = self._addition, None
        return addition(norm) if addition else self._backend.rms_norm(self._values, norm)
