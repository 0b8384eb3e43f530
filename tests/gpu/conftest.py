from dataclasses import fields, is_dataclass, replace
from functools import partial

import pytest
import torch

from paceline.kernels.interface.backend import DeltaRule, KvCache, Matrix
from paceline.kernels.interface.formats import AttentionMask
from paceline.kernels.interface.weights import Weights

pytest.register_assert_rewrite("tests.gpu.checks")

STAYING = KvCache | Matrix | DeltaRule | AttentionMask | Weights


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, tuple):
        return tuple(moved(each, device) for each in value)
    if is_dataclass(value) and not isinstance(value, STAYING):
        return replace(
            value, **{f.name: moved(getattr(value, f.name), device) for f in fields(value)}
        )
    return value


class FromHost:
    """A backend that takes and gives tensors on the host, as the reference does."""

    def __init__(self, backend, dtype):
        self.backend, self.dtype = backend, dtype

    def __getattr__(self, name):
        def call(*arguments, **options):
            on_device = moved(arguments, self.backend.device)
            result = getattr(self.backend, name)(*on_device, **options)
            if name.startswith("add_") or name in ("norm_heads", "gate", "soft_cap"):
                arguments[0].copy_(on_device[0])
            return moved(result, "cpu")

        return call


@pytest.fixture
def backend_class():
    """Imported late, as Triton must know beforehand whether it interprets."""
    if torch.cuda.is_available():
        from paceline.kernels.gpu.backend import GpuBackend
        from paceline.kernels.gpu.launching import Card

        major, minor = torch.cuda.get_device_capability()
        return partial(GpuBackend, torch.device("cuda", 0), card=Card.of(10 * major + minor))
    from tests.gpu.interpreter import Interpreted

    return Interpreted


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def backend(request, backend_class):
    torch.manual_seed(0)
    return FromHost(backend_class(request.param), request.param)
