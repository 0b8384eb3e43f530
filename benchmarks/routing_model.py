"""Says how a step's rows fall on the ranks' experts, from a model's recorded routing.

Real routing is skewed, and a layer waits for its busiest rank, so even routing would flatter.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np
from numpy.typing import NDArray

from paceline.worker.config.layers import ExpertsSpec
from paceline.worker.config.slices import even_shares
from paceline.worker.config.traffic import Reach
from paceline.worker.parallel.routes import plan_rounds

_SAMPLES = 24  # layers of steps
_TIMED_PLANS = 5


@dataclass(frozen=True)
class ExpertWork:
    """What some layers of some steps ask of each rank. The arrays are [samples, ranks]."""

    woken: NDArray[np.integer]  # its experts that any row chose
    choices: NDArray[np.integer]
    reach: Reach
    planning_seconds: float  # that a host takes here to plan one layer's sparse exchange

    @property
    def imbalance(self) -> float:
        """The busiest rank's choices over the mean."""
        return float(self.choices.max(1).mean() / self.choices.mean())


class RecordedRouting:
    """Lends one model's routing to models with any number of experts.

    A wider layer is made of several recorded ones side by side, and a token keeps some of its
    choices among them. Each expert thus has a real one's popularity.
    """

    def __init__(self, sequences: Sequence[NDArray[np.integer]]) -> None:
        """Each sequence's choices are [tokens, layers, top-k]."""
        self._choices = np.concatenate(sequences).astype(np.int32)
        self._experts = int(self._choices.max()) + 1
        self.work = cache(self._work)

    def _work(self, spec: ExpertsSpec, rows: int, ranks: int) -> ExpertWork:
        random, shares = np.random.default_rng(0), even_shares(spec.experts, ranks)
        steps = [self._step(spec, rows, random) for _ in range(_SAMPLES)]
        firsts = [share.start for share in shares]
        by_expert = np.stack([np.bincount(each.ravel(), minlength=spec.experts) for each in steps])
        owners = np.sort(np.searchsorted(firsts, np.concatenate(steps), "right"))
        reached, away = 1 + (np.diff(owners) > 0).sum(1).mean(), (ranks - 1) / ranks
        return ExpertWork(
            woken=np.add.reduceat(np.sign(by_expert), firsts, 1),
            choices=np.add.reduceat(by_expert, firsts, 1),
            reach=Reach(float(reached * away), spec.routing.top_k * away),
            planning_seconds=median(_time_plan(each, shares) for each in steps[:_TIMED_PLANS]),
        )

    def _step(self, spec: ExpertsSpec, rows: int, random: np.random.Generator) -> NDArray[np.int32]:
        tokens, layers, _ = self._choices.shape
        copies = -(-spec.experts // self._experts)
        some = self._choices[
            random.integers(tokens, size=(rows, 1)), random.choice(layers, copies, copies > layers)
        ]
        pool = (some + self._experts * np.arange(copies)[:, None]).reshape(rows, -1)
        kept = np.argsort(random.random(pool.shape) + (pool >= spec.experts))[
            :, : spec.routing.top_k
        ]
        return np.take_along_axis(pool, kept, 1).astype(np.int32)


def _time_plan(choices: NDArray[np.int32], shares: list[range]) -> float:
    counts, started = list(map(len, even_shares(len(choices), len(shares)))), time.perf_counter()
    list(plan_rounds(choices, counts, shares, len(shares) - 1))
    return time.perf_counter() - started
