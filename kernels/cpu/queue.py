"""Decides when the CPU's kernels run: behind Python, as on a GPU, or again from a recording.

While kernels are *queued*, a helper thread starts on the first call as Python prepares the rest,
and Python's thread joins in when a result is needed. Otherwise every thread would idle between
kernels, for a tenth of a decode step.

Invariant: torch never overtakes a waiting kernel. While kernels may wait, each call into torch,
whoever makes it, finishes them first. So no caller has anything to remember.

A *recording* holds a pass's kernels and torch operations, to run without the Python that chose
them.

Invariant: as in a CUDA graph, a replay reads and writes the very memory that the recorded pass
did. So what a pass does may follow from its tensors' shapes, and never from their values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from inspect import isfunction
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode

from paceline.kernels.cpu import _native

P = ParamSpec("P")
T = TypeVar("T")
_Step = Callable[[], object]

_SHAPE_QUERIES = {"__get__", "__len__", "dim", "numel", "size"}
_MOST_BYTES = 2 << 20  # of waiting outputs; past it, reusing their memory gains more


@dataclass(frozen=True)
class Recording:
    """A recorded pass. Each replay overwrites `result`."""

    steps: list[_Step]
    held: list[Tensor]  # the kernels know only their addresses
    result: Tensor
    nbytes: int

    def replay(self) -> Tensor:
        for step in self.steps:
            step()
        return self.result


class KernelQueue:
    """The base of a backend whose public methods launch kernels.

    Those methods ask torch only for shapes, addresses and new memory, so inside them torch neither
    waits for kernels nor is recorded.
    """

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if isfunction(method) and not name.startswith("_"):
                setattr(cls, name, _without_waiting(method))

    def __init__(self, runner: _native.Runner, has_helpers: bool) -> None:
        self._run, self._has_helpers = runner, has_helpers
        self._held: list[Tensor] | None = None  # all that the waiting calls read or write
        self._bytes = 0

    @contextmanager
    def queueing(self) -> Iterator[None]:
        if not self._has_helpers or self._held is not None:
            yield
            return
        self._run.queueing, self._held = True, []
        try:
            with _KernelsFirst(self._flush):
                yield
        finally:
            try:
                self._flush()
            finally:
                self._run.queueing, self._held, self._bytes = False, None, 0

    def record(self, forward: Callable[[], Tensor]) -> Recording:
        """Runs `forward` once, with no kernel left waiting, and returns its recording."""
        held, recorder = list[Tensor](), _Recorder(self._run)
        self._run.recording, self._held = True, held
        try:
            with recorder:
                result = forward()
            return Recording(recorder.steps, held, result, self._bytes + recorder.nbytes)
        finally:
            recorder.take_kernels()
            self._run.recording, self._held, self._bytes = False, None, 0

    def _flush(self) -> None:
        if self._held and self._run.queueing:
            self._run.flush()
            self._held, self._bytes = [], 0

    def _new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A call must make its outputs before it takes any address, as this may flush."""
        if self._bytes > _MOST_BYTES:
            self._flush()
        tensor = torch.empty(shape, dtype=dtype)
        if self._held is not None:
            self._bytes += tensor.nbytes
        return tensor

    def _address(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
        if tensor.dtype is not dtype or not tensor.is_contiguous():
            raise TypeError(f"a kernel needs a contiguous {dtype} tensor")
        if self._held is not None:
            self._held.append(tensor)
        return tensor.data_ptr()

    def _indices(self, tensor: Tensor) -> int:
        return self._address(tensor, torch.int32)


class _Recorder(TorchFunctionMode):
    """Puts torch's operations in their places among the kernels that the runner records."""

    def __init__(self, runner: _native.Runner) -> None:
        self._runner = runner
        self.steps: list[_Step] = []
        self.nbytes = 0  # of torch's results

    def take_kernels(self) -> None:
        if calls := self._runner.take_recorded():
            self.steps.append(partial(self._runner.replay, calls))

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        call = partial(function, *arguments, **options or {})
        result, subject = call(), next(iter(arguments), None)
        if result is None or result is subject:
            self._add(call)
        elif not isinstance(result, Tensor):
            if function.__name__ not in _SHAPE_QUERIES:
                raise TypeError(f"a recorded pass cannot call {function.__name__} on a tensor")
        elif not (isinstance(subject, Tensor) and _share_memory(subject, result)):
            self._add(lambda: result.copy_(call()))
            self.nbytes += result.nbytes
        return result

    def _add(self, step: _Step) -> None:
        self.take_kernels()
        self.steps.append(step)


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _without_waiting(method: Callable[P, T]) -> Callable[P, T]:
    @wraps(method)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        with DisableTorchFunction():
            return method(*arguments, **options)

    return call


class _KernelsFirst(TorchFunctionMode):
    """Finishes the waiting kernels before each call into torch."""

    def __init__(self, finish_kernels: Callable[[], None]) -> None:
        self._finish_kernels = finish_kernels

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        self._finish_kernels()
        return function(*arguments, **options or {})
