"""The sequences that wait for a slot. Nothing here walks them all for the sake of one."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from heapq import merge

from paceline.router.core.scheduling.sequence import BY_PLACE, Sequence


class WaitingQueue:
    """Keeps short and long prompts apart, each in order of place. Its fields are for reading.

    A sequence must not change its place, tokens, length to read or crashes while it is in here.
    """

    def __init__(self, is_long: Callable[[Sequence], bool]) -> None:
        self.short: list[Sequence] = []
        self.long: list[Sequence] = []
        self.tokens = 0
        self.restarted = 0  # So many were running when the ranks were lost.
        self._is_long = is_long

    def __len__(self) -> int:
        return len(self.short) + len(self.long)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(merge(self.short, self.long, key=BY_PLACE))

    def add(self, sequence: Sequence) -> None:
        insort(self._list_for(sequence), sequence, key=BY_PLACE)
        self._count(sequence, 1)

    def discard(self, sequence: Sequence) -> bool:
        """Returns whether it was waiting."""
        if found := discard_by_place(self._list_for(sequence), sequence):
            self._count(sequence, -1)
        return found

    def take_all(self) -> list[Sequence]:
        sequences = list(self)
        self.short, self.long, self.tokens, self.restarted = [], [], 0, 0
        return sequences

    def _list_for(self, sequence: Sequence) -> list[Sequence]:
        return self.long if self._is_long(sequence) else self.short

    def _count(self, sequence: Sequence, sign: int) -> None:
        self.tokens += sign * len(sequence.tokens)
        if sequence.crashes:
            self.restarted += sign


def discard_by_place(sequences: list[Sequence], sequence: Sequence) -> bool:
    """Removes it from a list that is in order of place, and returns whether it was there."""
    at = bisect_left(sequences, sequence.place, key=BY_PLACE)
    if found := at < len(sequences) and sequences[at] is sequence:
        del sequences[at]
    return found
