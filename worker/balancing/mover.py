"""Copies experts from rank to rank, a piece between each two steps.

The bytes come from a rank that holds the expert, already rounded and packed. So no file is read,
and a copy cannot differ from its original. They gather in a buffer that no table names.

Invariant: until the last piece has come, no place and no table changes. Then all change at once.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.worker.balancing.arrangement import Arrangement, Integers
from paceline.worker.balancing.places import MovablePlaces
from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import Transport


class _Copy(NamedTuple):
    sender: int
    source: int  # among the sender's places
    receiver: int
    target: int  # among the receiver's


class Mover:
    """Every rank makes the same calls, and takes as many steps over each."""

    def __init__(
        self, transport: Transport, placement: Placement, buffer: Tensor, piece_bytes: int
    ) -> None:
        """`buffer` has room for any one expert. No rank sends more than `piece_bytes` in a step."""
        self._transport, self._rank, self._ranks = transport, placement.rank, placement.ranks
        self._buffer, self._piece_bytes = buffer, piece_bytes

    def move(self, layer: MovablePlaces, goal: Arrangement, nodes: Integers) -> Iterator[int]:
        """Brings a layer to `goal`, which may give each rank one new expert at most.

        It pauses after each piece, and yields how many copies came into use with it.
        """
        copies = _choose_senders(layer.arrangement, goal, nodes)
        outgoing = [each for each in copies if each.sender == self._rank]
        incoming = [each for each in copies if each.receiver == self._rank]
        if len(incoming) > 1:
            raise ValueError("a rank has room for only one arriving expert")
        sent, received = [0] * self._ranks, [0] * self._ranks
        for each in outgoing:
            sent[each.receiver] = 1
        for each in incoming:
            received[each.sender] = 1
        sources = [layer.memory_of(each.source) for each in outgoing]
        sizes = [len(part) for part in layer.memory_of(0)]
        arrived = self._buffer[: sum(sizes)]
        most_sent = max(Counter(each.sender for each in copies).values(), default=1)
        length = self._piece_bytes // most_sent
        for start in range(0, len(arrived) if copies else 0, length):
            if start:
                yield 0
            piece = arrived[start : start + length]
            rows = piece.new_empty(len(sources), len(piece))
            for row, parts in zip(rows, sources, strict=True):
                torch.cat(_between(parts, start, start + length), out=row)
            for row in self._transport.exchange(rows, sent, received):
                piece.copy_(row)
        for each in incoming:
            for part, new in zip(
                layer.memory_of(each.target), torch.split(arrived, sizes), strict=True
            ):
                part.copy_(new)
        layer.switch_to(goal)
        yield len(copies)


def _choose_senders(now: Arrangement, goal: Arrangement, nodes: Integers) -> list[_Copy]:
    """Takes each expert from the receiver's own node if it can, and then from the least busy."""
    copies, sends = [], Counter[int]()
    for receiver, target in np.argwhere(goal.arrivals(now)).tolist():
        holders = np.argwhere(now.held == goal.held[receiver, target]).tolist()
        options = [_Copy(sender, source, receiver, target) for sender, source in holders]
        near = [each for each in options if nodes[each.sender] == nodes[receiver]]
        copies.append(copy := min(near or options, key=lambda each: sends[each.sender]))
        sends[copy.sender] += 1
    return copies


def _between(parts: list[Tensor], start: int, stop: int) -> list[Tensor]:
    """Slices the parts as if they lay end to end."""
    slices = []
    for part in parts:
        slices.append(part[max(start, 0) : max(stop, 0)])
        start, stop = start - len(part), stop - len(part)
    return slices
