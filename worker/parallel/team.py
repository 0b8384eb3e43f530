"""Joins what the members of one home have each computed a part of.

Invariant: members only copy bytes to each other, so no way of splitting can change a bit.
"""

from typing import Protocol

import torch
from torch import Tensor

from paceline.worker.parallel.transport import Transport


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


class ExchangingTeam:
    """Gathers over a transport that joins the home's members, and no other rank."""

    def __init__(self, member: int, size: int, transport: Transport) -> None:
        self.member, self.size, self._transport = member, size, transport

    def gather_columns(self, part: Tensor, widths: list[int]) -> Tensor:
        rows, sizes = len(part), [len(part) * width for width in widths]
        pieces = torch.split(self._transport.share(part.view(-1, 1), sizes), sizes)
        return torch.cat([each.view(rows, n) for each, n in zip(pieces, widths, strict=True)], 1)

    def gather_rows(self, part: Tensor, counts: list[int]) -> Tensor:
        return self._transport.share(part, counts)
