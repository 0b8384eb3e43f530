"""A kernel with inputs of some size, in a form that any backend can run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from paceline.kernels.interface.backend import Backend

Run = Callable[[range], Sequence[Tensor]]
"""Computes some rows of the batch with no others beside them. Each result has a row for each."""

Prepare = Callable[[Backend], Run]
"""Makes the weights and inputs, which are the same for every backend."""


@dataclass(frozen=True)
class Case:
    """Cases of one name are the same case."""

    kernel: str
    detail: str
    rows: int
    prepare: Prepare
    shared_out: Prepare | None = None  # the same work, as several ranks would do it
    tolerance: float = 1e-3
    may_round: bool = False  # to the backend's 16-bit type, which widens the tolerance
    reference_rows: int = 32  # the reference is slow, so it computes only the first rows

    @property
    def name(self) -> str:
        return f"{self.kernel} ({self.detail})"


def distinct(cases: Iterable[Case]) -> list[Case]:
    return list({case.name: case for case in cases}.values())


@dataclass(frozen=True)
class Effort:
    """How much of a model's size its cases take on. A cap of None leaves the real size."""

    rows: int
    logit_rows: int
    context: int
    max_drafts: int
    ranks: int = 1
    most_outputs: int | None = None
    most_experts: int | None = None
    batches_only: bool = False  # leaves out the kernels that never see more than one row

    def outputs(self, real: int) -> int:
        return min(real, self.most_outputs or real)
