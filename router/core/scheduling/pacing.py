"""Decides how many rows of prompts a step takes, so that the replies beside them keep flowing.

A chunk's size changes no token.
"""

from collections import deque
from math import ceil

from paceline.proto.control_pb2 import Limits
from paceline.router.core.scheduling.sequence import Sequence

_STRETCH = 2.5  # This leaves a noisy machine room under five times the usual gap.
_UNNOTICED_SECONDS = 0.02
_MOST_GROWTH = 2
_STEPS_UNTIL_STALE = 64
_FEWEST_ROWS = 16  # Attention reads even the longest context once for all of these.


class Pacer:
    """Aims a step at a few times the length of one that only decodes, and learns both lengths."""

    def __init__(self) -> None:
        self._least_rows = 1
        self._usual: deque[float] = deque(maxlen=8)  # These recent steps had no prefill.
        self._decoders, self._age = 0, 0  # These are as of the last of those.
        self._rows, self._seconds = 0, 1.0  # This is the last chunk that said something.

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


class ChunkSizes:
    """Chunks are small beside streams, and never so large that a newcomer waits long."""

    def __init__(self, limits: Limits, paced: bool) -> None:
        self._sizes, self._step_rows = limits.chunks, limits.max_num_batched_tokens
        self._paced = paced
        self.pacer = Pacer()

    def beside_streams(self, first: Sequence, decoders: int) -> int:
        """Returns the rows that all the homes' prompts share, of which `first` leads."""
        return self.pacer.prefill_rows(decoders, self._at_context(self._sizes.least_rows, first))

    def for_long(self, sequence: Sequence) -> int:
        if not (self._paced and self._sizes.most_rows) or sequence.is_catching_up:
            return self._step_rows
        return min(self._at_context(self._sizes.most_rows, sequence), self._step_rows)

    def _at_context(self, rows: int, sequence: Sequence) -> int:
        """Returns as many as take the same time, now that each also reads the prompt so far."""
        context = sequence.allocation.fewest if sequence.allocation else 0
        if doubling := self._sizes.doubling_context:
            return max(rows * doubling // (doubling + context), min(rows, _FEWEST_ROWS))
        return rows
