"""What the layers share while they run over one batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from paceline.kernels.interface.backend import Backend, Norm
from paceline.worker.layers.batch import Batch
from paceline.worker.layers.load_context import Rotary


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


class ForwardPass:
    """What the layers share while they run over one batch."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._rotations = batch, dict[Rotary, Tensor]()
        self.metadata, self.rows = batch.metadata, batch.rows
        self.window_metadata = batch.window_metadata
        self.expert_choices: list[Tensor] = []  # of each MoE layer, for all the ranks' rows

    def rotation(self, rotary: Rotary) -> Tensor:
        if rotary not in self._rotations:
            self._rotations[rotary] = rotary(self.metadata.positions)
        return self._rotations[rotary]

    @property
    def can_narrow(self) -> bool:
        return self.rows is not self._batch.outputs

    def narrow(self, hidden: Tensor) -> Tensor:
        """Keeps only the rows that need logits. No mixer may follow. Safe to repeat."""
        if not self.can_narrow:
            return hidden
        self.rows = self._batch.outputs
        return hidden[self._batch.output_rows]


class Block(Protocol):
    """A layer's mixer, or its MLP."""

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        """Adds its result for this rank's rows `x`."""
