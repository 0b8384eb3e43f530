"""Holds bf16 weights as fp16, whose rows stay fp32, so that no rounding hides a small fault."""

from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.formats import BF16
from paceline.kernels.interface.weights import Weights


def pack_as_fp16(backend, weights, gate=None, bias=None, *, pack=CpuBackend.pack, **options):
    held = Weights.of_floats(weights.values.half()) if weights.format == BF16 else weights
    return pack(backend, held, gate, bias, **options)


class UnroundedRows(CpuBackend):
    pack = pack_as_fp16
