"""The objects that own a model's matrices. Blocks get them from a LoadContext.

A block only calls them, so a matrix that is sliced over ranks, or has an adapter, is a subclass.
"""

from torch import Tensor

from paceline.kernels.interface.backend import Backend, Matrix
from paceline.worker.layers.forward_pass import Residual


class Linear:
    """Multiplies rows by a matrix, and applies the bias and the gate that it was packed with."""

    def __init__(self, backend: Backend, matrix: Matrix) -> None:
        self._backend, self._matrix = backend, matrix

    def __call__(self, x: Tensor, scale: float = 1.0) -> Tensor:
        return self._backend.linear(x, self._matrix, scale)

    def add_to(self, residual: Residual, x: Tensor, scale: float = 1.0) -> None:
        """Adds the product to the residual, without a tensor in between."""
        residual.add(self._backend.add_linear, x, self._matrix, scale)


class HeadwiseLinear:
    """Multiplies each head of a row by a matrix of its own."""

    def __init__(self, backend: Backend, stack: Matrix) -> None:
        self._backend, self._stack = backend, stack

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.linear_heads(x, self._stack)


class Embedding:
    """Looks up a row for each id, which must be below `size`."""

    def __init__(self, backend: Backend, table: Matrix) -> None:
        self._backend, self._table, self.size = backend, table, table.outputs

    def __call__(self, ids: Tensor, scale: float = 1.0) -> Tensor:
        return self._backend.embed(self._table, ids, scale)

    def as_linear(self) -> Linear:
        """Returns a tied head, which shares the table's memory."""
        return Linear(self._backend, self._table)
