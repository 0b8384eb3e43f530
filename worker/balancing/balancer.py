"""Watches the experts' loads for a while, plans better places and moves them there, for ever.

The work is cut into slices, of which each step does one: a sum of counts, one move's search, or one
piece of an expert. So no step waits for more, and no thread competes with the steps for Python.

Invariant: every rank counts the same choices and does the same slice after the same step. So all
agree on each plan and on the step at which it takes effect, and no message is needed. Nothing here
outlives the ranks, which always start with each expert in its first place.
"""

import logging
import zlib
from collections.abc import Generator, Iterator, Sequence
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import ExpertBalancing
from paceline.worker.balancing.arrangement import Integers
from paceline.worker.balancing.mover import Mover
from paceline.worker.balancing.places import MovablePlaces
from paceline.worker.balancing.planner import plan
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import Transport

logger = logging.getLogger(__name__)

# A rank sends this much in a step. Each takes a fraction of a millisecond on its usual link.
PIECE_BYTES = {"cpu": 1 << 20, "cuda": 8 << 20}
_STEPS_IN_FLIGHT = 2  # After so many more, a download has surely arrived.


class Balancer:
    """One rank's part in balancing all the layers."""

    def __init__(
        self,
        backend: Backend,
        transport: Transport,
        placement: Placement,
        layers: Sequence[MovablePlaces],
        schedule: ExpertBalancing,
    ) -> None:
        self._backend, self._transport, self._placement = backend, transport, placement
        self._layers, self._schedule = layers, schedule
        self._nodes = np.arange(placement.ranks) // (schedule.ranks_per_node or placement.ranks)
        size = max(sum(map(len, layer.memory_of(0))) for layer in layers)
        buffer = torch.empty(size, dtype=torch.uint8, device=backend.device)
        self._mover = Mover(transport, placement, buffer, PIECE_BYTES[backend.device.type])
        self._counts = buffer.new_zeros((len(layers), layers[0].count), dtype=torch.int64)
        self._slices = self._run()

    def after_step(self, counts: Tensor) -> int:
        """Takes the step's rows in each layer's places. Returns how many copies came into use."""
        self._counts += counts
        return next(self._slices)

    def _run(self) -> Iterator[int]:
        window, interval = self._schedule.window_steps, self._schedule.interval_steps
        alike = yield from self._layers_held_alike()
        loads = np.zeros((len(self._layers), self._layers[0].arrangement.experts), np.int64)
        while True:
            yield from repeat(0, max(interval - window, 0))
            self._counts.zero_()
            yield from repeat(0, min(interval, window))
            counts = yield from self._read(self._counts.clone())
            # A window that is longer than the interval keeps a share of the earlier loads.
            loads -= -(-loads // max(round(window / interval), 1))
            for index in alike:
                layer = self._layers[index]
                loads[index] += layer.arrangement.by_expert(counts[index])
                yield from self._improve(layer, loads[index])

    def _improve(self, layer: MovablePlaces, loads: Integers) -> Iterator[int]:
        """Makes the plan's moves in rounds, each as long as no rank needs a second expert."""
        goal = layer.arrangement
        for better in plan(goal, loads, self._nodes):
            yield 0
            if better.arrivals(layer.arrangement).sum(1).max() > 1:
                yield from self._mover.move(layer, goal, self._nodes)
            goal = better
        yield 0
        if goal is not layer.arrangement:
            yield from self._mover.move(layer, goal, self._nodes)

    def _layers_held_alike(self) -> Generator[int, None, list[int]]:
        """A stack's layout may depend on which experts it has, as with GPTQ's order of inputs."""
        own = np.array([[_layout_digest(layer) for layer in self._layers]], np.int64)
        (uploaded,) = self._backend.upload([own])
        digests = yield from self._read(self._transport.share(uploaded, [1] * len(self._nodes)))
        alike = (digests == own).all(0)
        if not alike.all() and self._placement.rank == 0:
            logger.warning(
                "the experts of %d layer(s) will not move, as they are not all stored alike",
                (~alike).sum(),
            )
        return list(np.flatnonzero(alike).tolist())

    def _read(self, tensor: Tensor) -> Generator[int, None, Integers]:
        download = self._backend.download([tensor])
        yield from repeat(0, _STEPS_IN_FLIGHT)
        return download.get()[0].copy()


def _layout_digest(layer: MovablePlaces) -> int:
    formats, sizes = [stack.format for stack in layer.stacks], list(map(len, layer.memory_of(0)))
    return zlib.crc32(repr((formats, sizes)).encode())
