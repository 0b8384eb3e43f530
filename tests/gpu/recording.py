"""Stands in for the kernels and collectives of the GPU path, and records what it asks for."""

import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from paceline.worker.parallel.transport import ALL_GATHER, REDUCE_SCATTER

COLLECTIVES = "all_to_all_single", ALL_GATHER, REDUCE_SCATTER


@contextmanager
def intercepted(on_launch):
    """Kernels and collectives call `on_launch(kernel, grid, arguments, options)` and do nothing."""

    def launcher(kernel, grid):
        return lambda *arguments, **options: on_launch(kernel, grid, arguments, options)

    with ExitStack() as patches:
        patches.enter_context(patch.object(KernelInterface, "__getitem__", launcher))
        for name in COLLECTIVES:
            patches.enter_context(patch(f"torch.distributed.{name}", launcher(name, ())))
        yield


def sent_bytes(collective, out, rows, received=(), sent=(), group=None):
    """Counts what rank 0 sends to the others in a call with these arguments."""
    if collective == "all_to_all_single":
        return sum(sent[1:]) * rows.shape[1] * rows.itemsize
    return abs(out.nbytes - rows.nbytes)


def outline(value):
    if isinstance(value, torch.Tensor):
        return value.device.type, value.dtype, value.shape, value.storage_offset()
    return [outline(each) for each in value] if isinstance(value, list | tuple) else value


class Trace(TorchDispatchMode):
    """Every kernel, collective and torch operation of a function, with the shapes it was given."""

    def __init__(self, function):
        super().__init__()
        self.calls, self.launches = [], []
        with self, intercepted(self._launch):
            self.result = function()

    def _launch(self, kernel, grid, arguments, options):
        self.calls.append(outline([kernel, grid, arguments, options]))
        self.launches.append((kernel if isinstance(kernel, str) else kernel.fn.__name__, grid))

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.calls.append(outline([operation, arguments]))
        if not operation.is_view and "empty" not in operation.__name__:
            self.launches.append((operation.__name__, ()))
        return operation(*arguments, **options or {})


class Memory(TorchDispatchMode):
    """The most bytes that a function holds on the device at once."""

    def __init__(self, function):
        super().__init__()
        self.peak, self._held = 0, weakref.WeakKeyDictionary()
        with self:
            function()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.is_meta:
            storage = result.untyped_storage()
            given = (each for each in arguments if isinstance(each, torch.Tensor))
            if not any(each.untyped_storage() is storage for each in given):
                self._held[storage] = storage.nbytes()
                self.peak = max(self.peak, sum(self._held.values()))
        return result
