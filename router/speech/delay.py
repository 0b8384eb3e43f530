"""The delay pattern: codebook c of a frame comes c rows late."""

from collections import deque
from collections.abc import Sequence

from paceline.proto.protocol.tokens import SpeechIds


def delayed(frames: Sequence[Sequence[int]], ids: SpeechIds) -> list[list[int]]:
    def code(time: int, book: int) -> int:
        return ids.boc if time < 0 else frames[time][book] if time < len(frames) else ids.eoc

    books = range(ids.codebooks)
    return [[code(row - b, b) for b in books] for row in range(len(frames) + len(books) - 1)]


class Undelay:
    def __init__(self, ids: SpeechIds) -> None:
        self._ids, self._rows = ids, deque[Sequence[int]](maxlen=ids.codebooks)

    def push(self, row: Sequence[int]) -> list[int] | None:
        """The frame that this row completes. One with a BOC or an EOC is dropped."""
        self._rows.append(row)
        frame = [each[book] for book, each in enumerate(self._rows)]
        return frame if len(frame) == self._ids.codebooks and max(frame) < self._ids.boc else None
