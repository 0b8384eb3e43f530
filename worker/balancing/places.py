"""Turns the experts that a layer's rows chose into the places that will run them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Matrix
from paceline.worker.balancing.arrangement import Arrangement, loaded_run
from paceline.worker.parallel.placement import Placement


class Places(Protocol):
    """One layer's places, which are numbered through the ranks and shared out evenly."""

    count: int

    def of(self, experts: Tensor) -> Tensor:
        """Takes all the homes' choices, and gives every rank the same answer. -1 stays -1."""


class FixedPlaces:
    """Each expert has one place, with its own number."""

    def __init__(self, experts: int) -> None:
        self.count = experts

    def of(self, experts: Tensor) -> Tensor:
        return experts


class MovablePlaces:
    """Looks places up in a table, which is overwritten in place so that graphs follow it."""

    def __init__(self, backend: Backend, start: Arrangement, stacks: Sequence[Matrix]) -> None:
        """`stacks` have one matrix each for every place on this rank."""
        self.count, self.arrangement, self.stacks = start.held.size, start, stacks
        self._backend = backend
        self._table = torch.tensor(start.table(), device=backend.device)

    def of(self, experts: Tensor) -> Tensor:
        return self._backend.look_up(experts, self._table)

    def memory_of(self, place: int) -> list[Tensor]:
        """Returns views of all the bytes in one of this rank's places, counted from its first."""
        return [part for stack in self.stacks for part in stack.memory_of(place)]

    def switch_to(self, arrangement: Arrangement) -> None:
        """Every rank must do so between the same two passes."""
        (table,) = self._backend.upload([arrangement.table()])
        self._table.copy_(table)
        self.arrangement = arrangement


class MovableLayers:
    """Gives each of a model's MoE layers its places as it is loaded, and keeps them in order."""

    def __init__(self, backend: Backend, placement: Placement, experts: int, places: int) -> None:
        """Each rank has so many `places` in a layer."""
        self._backend, self._start = backend, Arrangement.at_start(experts, placement.ranks, places)
        self.run_to_load = loaded_run(placement.own(experts), experts, places)
        self.first_place = placement.rank * places
        self.layers: list[MovablePlaces] = []

    def add(self, stacks: Sequence[Matrix]) -> MovablePlaces:
        """Takes the next layer's stacks, which must hold the experts of `run_to_load`."""
        self.layers.append(MovablePlaces(self._backend, self._start, stacks))
        return self.layers[-1]
