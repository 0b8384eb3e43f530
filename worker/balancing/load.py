"""Counts the rows that each layer's experts get, on the device, and never waits for it.

Every rank sees every row's choices. So rank 0 can count for the metrics, and each rank's balancer
has the same counts as the others'.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.wire_pb2 import Result
from paceline.worker.balancing.arrangement import Integers
from paceline.worker.balancing.balancer import Balancer
from paceline.worker.balancing.places import Places
from paceline.worker.parallel.placement import Placement

logger = logging.getLogger(__name__)


class Tally(Protocol):
    """Knows which rank runs each choice."""

    shape: tuple[int, int]  # of its counts

    def add(self, choices: list[Tensor], counts: Tensor) -> None: ...

    def by_rank(self, counts: Integers) -> Integers:
        """Returns the rows of each rank, for each layer that it tells apart."""


class EveryChoiceOnEveryRank:
    """Serves a lone rank, or ranks that each hold a slice of every expert."""

    def __init__(self, backend: Backend, ranks: int, experts: int) -> None:
        self.shape, self._backend, self._ranks = (1, experts), backend, ranks

    def add(self, choices: list[Tensor], counts: Tensor) -> None:
        self._backend.count_choices(torch.cat(choices), counts[0])

    def by_rank(self, counts: Integers) -> Integers:
        return np.full((1, self._ranks), counts.sum())


class ChoicesByPlace:
    """Serves ranks that hold whole experts."""

    def __init__(self, backend: Backend, placement: Placement, layers: Sequence[Places]) -> None:
        self.shape, self._backend, self._layers = (len(layers), layers[0].count), backend, layers
        self._starts = [share.start for share in placement.shares(layers[0].count)]

    def add(self, choices: list[Tensor], counts: Tensor) -> None:
        for index, (places, experts) in enumerate(zip(self._layers, choices, strict=True)):
            self._backend.count_choices(places.of(experts), counts[index])

    def by_rank(self, counts: Integers) -> Integers:
        return np.add.reduceat(counts, self._starts, axis=1)


class ExpertLoad:
    """Hands each step's counts to the metrics, and to the balancer if there is one."""

    def __init__(
        self, backend: Backend, tally: Tally, balancer: Balancer | None = None, log_steps: int = 0
    ) -> None:
        self._backend, self._tally, self._balancer = backend, tally, balancer
        self._counts = torch.zeros(tally.shape, dtype=torch.int32, device=backend.device)
        self._log = _BalancednessLog(log_steps) if log_steps else None

    def add(self, choices: list[Tensor]) -> None:
        """Counts each MoE layer's choices in one pass. It may be captured in a graph."""
        self._tally.add(choices, self._counts)

    def forget(self) -> None:
        """Discards the warm-up's counts."""
        self._counts.zero_()

    def end_step(self) -> Callable[[Result], None]:
        """Returns what writes the step's loads into its result.

        Each rank calls this once after each step's pass, as its balancer may send bytes.
        """
        counts = self._counts.clone()
        self._counts.zero_()
        download = self._backend.download([counts])
        moves = self._balancer.after_step(counts) if self._balancer else 0

        def report(result: Result) -> None:
            rows = self._tally.by_rank(download.get()[0])
            result.expert_choices.extend(rows.sum(0).tolist())
            result.busiest_expert_choices, result.expert_moves = int(rows.max(1).sum()), moves
            if self._log:
                self._log.add(result)

        return report


class _BalancednessLog:
    """Logs what vLLM calls balancedness: the mean rank's rows over the busiest rank's."""

    def __init__(self, steps: int) -> None:
        self._steps, self._totals = steps, Counter[str]()

    def add(self, result: Result) -> None:
        totals, by_rank = self._totals, result.expert_choices
        most = result.busiest_expert_choices * len(by_rank)
        totals.update(steps=1, rows=sum(by_rank), most=most, moves=result.expert_moves)
        if totals["steps"] == self._steps:
            balancedness = totals["rows"] / totals["most"] if totals["most"] else 1
            logger.info(
                "the experts' balancedness is %.3f; %d moved", balancedness, totals["moves"]
            )
            totals.clear()
