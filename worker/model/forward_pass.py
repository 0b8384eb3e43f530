from typing import Protocol

from torch import Tensor

from paceline.worker.model.batch import Batch
from paceline.worker.model.residual import Residual
from paceline.worker.model.rotary import Rotary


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


class Half(Protocol):
    """A layer's mixer, or its MLP."""

    def add_to(self, residual: Residual, x: Tensor, forward: ForwardPass) -> None:
        """Adds its result for this rank's rows `x`."""
