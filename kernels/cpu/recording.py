"""A pass's kernels and torch operations, to run again without the Python that chose them.

Invariant: as in a CUDA graph, a replay reads and writes the very memory that the recorded pass
did. So what a pass does may follow from its tensors' shapes, and never from their values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.kernels.cpu import _native

Step = Callable[[], object]

_SHAPE_QUERIES = {"__get__", "__len__", "dim", "numel", "size"}


@dataclass(frozen=True)
class Recording:
    """Each replay overwrites `result`."""

    steps: list[Step]
    held: list[Tensor]  # the kernels know only their addresses
    result: Tensor
    nbytes: int

    def replay(self) -> Tensor:
        for step in self.steps:
            step()
        return self.result


class Recorder(TorchFunctionMode):
    """Puts torch's operations in their places among the kernels that the runner records."""

    def __init__(self, runner: _native.Runner) -> None:
        self._runner = runner
        self.steps: list[Step] = []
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

    def _add(self, step: Step) -> None:
        self.take_kernels()
        self.steps.append(step)


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
