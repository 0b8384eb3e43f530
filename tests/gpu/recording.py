"""Runs the GPU path on tensors that have shapes and no values, and records what it asks for."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from paceline.proto.control_pb2 import Limits
from paceline.worker.model.caches import Caches
from paceline.worker.model.decoder import Decoder
from paceline.worker.model.load_context import LoadContext
from paceline.worker.parallel.dispatch import Alone, EveryRowToEveryRank
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import TorchTransport
from paceline.worker.weights.checkpoint import Checkpoint
from paceline.worker.weights.dummy import DummyTensors, dummy_reader


class Shapes(DummyTensors):
    def read(self, name, shape, types=None):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def model_without_values(spec, dtype, placement=None, capability=90):
    from paceline.kernels.gpu.backend import GpuBackend
    from paceline.kernels.gpu.card import Card

    backend, weights = GpuBackend(torch.device("meta"), dtype, Card.of(capability)), spec.weights
    reader = dummy_reader(weights.stored)
    checkpoint = Checkpoint(Shapes(backend.device), reader, weights.rounding, backend)
    alone = placement in (None, Placement())
    dispatcher = Alone() if alone else EveryRowToEveryRank(placement, TorchTransport())
    caches = Caches(backend, Limits(max_num_seqs=4, max_drafts=15))
    return Decoder(LoadContext(spec, checkpoint, backend, dispatcher, caches))


@contextmanager
def intercepted(on_launch):
    """Kernels and collectives call `on_launch(kernel, grid, arguments, options)` and do nothing."""

    def launcher(kernel, grid):
        return lambda *arguments, **options: on_launch(kernel, grid, arguments, options)

    with (
        patch.object(KernelInterface, "__getitem__", launcher),
        patch("torch.distributed.all_to_all_single", launcher("all to all", ())),
    ):
        yield


def outline(value):
    if isinstance(value, torch.Tensor):
        return value.device.type, value.dtype, value.shape, value.storage_offset()
    return [outline(each) for each in value] if isinstance(value, list | tuple) else value


class Trace(TorchDispatchMode):
    """Every kernel, collective and torch operation of a function, with the shapes it was given."""

    def __init__(self, function):
        super().__init__()
        self.calls = []
        with self, intercepted(lambda *call: self.calls.append(outline(call))):
            function()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.calls.append(outline([operation, arguments]))
        return operation(*arguments, **options or {})
