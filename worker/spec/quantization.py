"""The formats in which a model's weights are held."""

from dataclasses import dataclass

from paceline.kernels.interface.formats import BF16, INT4, INT8, WeightFormat
from paceline.worker.spec.stored.format import StoredFormat

ROUNDINGS = {"none": None, "int8": INT8, "int4": INT4}
"""By the value of --quantization."""


@dataclass(frozen=True)
class WeightPlan:
    """How the checkpoint stores its matrices, and what those in 16 bits become at load."""

    stored: StoredFormat | None = None
    rounding: WeightFormat | None = None

    @property
    def name(self) -> str:
        """As in ServerInfoResponse."""
        formats = self.stored and self.stored.held_as, self.rounding
        return "+".join(each.name for each in formats if each) or "none"

    @property
    def of_layers(self) -> WeightFormat:
        return self.stored.held_as if self.stored else self.of_tables

    def of_part(self, layer: int | str, part: str) -> WeightFormat:
        """A mixer or a dense MLP, which a checkpoint may leave wider than the rest."""
        return (self.stored and self.stored.format_of(layer, part)) or self.of_tables

    def of_experts(self, layer: int | str, module: str) -> WeightFormat:
        """A checkpoint may leave whole layers in 16 bits, above all its MTP layer."""
        return (self.stored and self.stored.format_of_experts(layer, module)) or self.of_tables

    @property
    def of_tables(self) -> WeightFormat:
        """The embedding and the head, which checkpoints leave in 16 bits."""
        return self.rounding or BF16
