"""How many rows of prompts a step may take, so that the replies beside them keep flowing.

It aims a step at a few times the length of one that only decodes, and learns both from the
results. A chunk's size changes no token.
"""

from collections import deque
from math import ceil

_STRETCH = 2.5  # leaves room under five times the usual gap for a noisy machine
_UNNOTICED_SECONDS = 0.02
_MOST_GROWTH = 2
_STEPS_UNTIL_STALE = 64


class Pacer:
    def __init__(self) -> None:
        self._least_rows = 1
        self._usual: deque[float] = deque(maxlen=8)  # seconds of recent steps without prefill
        self._decoders, self._age = 0, 0  # in the last of those, and the steps since
        self._rows, self._seconds = 0, 1.0  # of the last chunk that said something

    def prefill_rows(self, decoders: int, least_rows: int) -> int:
        """0 asks for a step without prefill, to measure the usual gap afresh."""
        self._least_rows = least_rows
        if self._age >= _STEPS_UNTIL_STALE or not self._is_like(decoders):
            return 0
        return self._chunk

    def observe(self, decoders: int, prefill_rows: int, drafts: int, seconds: float) -> None:
        if not prefill_rows:
            if not self._is_like(decoders):
                self._usual.clear()
            self._usual.append(seconds)
            self._decoders, self._age = decoders, 0
            return
        self._age += 1
        # Drafts pay for their own time with tokens, and must not starve the prompts.
        seconds *= 1 - drafts / (decoders + prefill_rows + drafts)
        # The quick, short end of a prompt says nothing about a full chunk.
        if self._usual and (seconds > self._aim or prefill_rows >= min(self._rows, self._chunk)):
            self._rows, self._seconds = prefill_rows, max(seconds, 1e-6)

    @property
    def _chunk(self) -> int:
        # Waking more experts makes a chunk's first rows the dearest, so shrinking takes more.
        # Growth is slower, as one quick step may be luck.
        spare = self._aim / self._seconds
        return max(ceil(self._rows * min(spare**0.5, spare**2, _MOST_GROWTH)), self._least_rows)

    @property
    def _aim(self) -> float:
        return max(_STRETCH * min(self._usual), _UNNOTICED_SECONDS)

    def _is_like(self, decoders: int) -> bool:
        return bool(self._usual) and self._decoders / 2 < decoders < self._decoders * 2
