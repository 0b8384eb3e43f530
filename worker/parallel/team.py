"""Joins what the members of one home have each computed a part of.

Invariant: members only copy bytes to each other, so no way of splitting can change a bit.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor

from paceline.worker.config.slices import column_shares


class Team(Protocol):
    """The ranks of one home. Every member makes the same calls in the same order."""

    member: int
    size: int

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        """Member m has `widths[m]` columns of every row. Returns the whole rows on all of them."""

    def gather_rows(self, part: Tensor, counts: list[int]) -> Tensor:
        """Member m has `counts[m]` rows. Returns all the rows on all of them."""


class Solo:
    """The team of a home that is one rank. It touches no tensor."""

    member, size = 0, 1

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        return part

    def gather_rows(self, part: Tensor, counts: list[int]) -> Tensor:
        return part


@dataclass(frozen=True)
class Columns:
    """The columns of some rows, as a team has shared them out."""

    team: Team
    shares: list[range]

    @classmethod
    def split(cls, team: Team, total: int) -> Self:
        return cls(team, column_shares(total, team.size))

    @cached_property
    def own(self) -> range:
        return self.shares[self.team.member]

    @cached_property
    def _widths(self) -> list[int]:
        return [len(share) for share in self.shares]

    def gather(self, part: Tensor) -> Tensor:
        """Takes this member's columns, and returns the whole rows."""
        return self.team.gather_columns(part, self._widths)

    def cut(self, whole: Tensor) -> Tensor:
        """Returns a copy of this member's columns."""
        return whole[..., self.own.start : self.own.stop].clone(
            memory_format=torch.contiguous_format
        )
