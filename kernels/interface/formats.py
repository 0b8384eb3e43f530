"""How a matrix's weights are held. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightFormat:
    """What a weight's bits mean. Nothing may guess that from a tensor's type."""

    name: str
    bits: int
    group: int = 0  # inputs of a row that share an fp32 scale; 0 if there are no scales

    @property
    def bytes_per_weight(self) -> float:
        """With its share of a scale."""
        return self.bits / 8 + (4 / self.group if self.group else 0)

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group)


FP32 = WeightFormat("fp32", 32)  # only on the way to another; no serving backend packs it
BF16 = WeightFormat("bf16", 16)
FP16 = WeightFormat("fp16", 16)
INT8 = WeightFormat("int8", 8, group=128)
FP8 = WeightFormat("fp8", 8, group=128)  # E4M3
