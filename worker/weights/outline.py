"""A checkpoint that checks its tensors as a load does, but copies next to none of their bytes."""

from collections.abc import Sequence

from paceline.kernels.interface.backend import Matrix
from paceline.kernels.interface.gates import Gate
from paceline.kernels.interface.weights import Weights
from paceline.worker.weights.checkpoint import Checkpoint


class Outline(Checkpoint):
    """Each matrix has its format and its rows, but only one column, of zeros."""

    def read(self, name: str, shape: tuple[int, ...], keep: range | None = None) -> Weights:
        empty = super().read(name, shape, range(0))
        rows = shape[0] if keep is None else len(keep), *shape[1:-1]
        scales, zeros, factors = (
            None if part is None else part.new_zeros(*rows, 1)
            for part in (empty.scales, empty.zeros, empty.factors)
        )
        return Weights(empty.format, empty.values.new_zeros(*rows, 1), scales, zeros, factors)

    def stack(
        self, patterns: Sequence[str], shape: tuple[int, ...], keep: range, gate: Gate | None = None
    ) -> Matrix:
        """It checks every rank's share."""
        return super().stack(patterns, shape, range(shape[0]), gate)
