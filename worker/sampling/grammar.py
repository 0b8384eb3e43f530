"""A sequence's place in its grammar.

Invariant: its answers, and the token at which it fails, depend on the kept tokens alone.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from paceline.kernels.interface.transfers import Array
from paceline.proto.model.grammars import GrammarCompiler
from paceline.worker.sampling.grammar_walk import GrammarWalk, Place


class Grammar:
    """It knows nothing of the end-of-sequence token, beyond whether the text may end here."""

    def __init__(self, compiler: GrammarCompiler, source: str) -> None:
        self._walk = GrammarWalk(compiler, source)
        self.seconds = 0.0  # of processor time, since its owner last set this to 0

    @property
    def kept(self) -> int:
        return self._walk.kept

    def start_drafts(self) -> None:
        """Only the tokens from here to the next `roll_back` can be taken back."""
        self._walk.start_drafts()

    def advance(self, token: int) -> None:
        with self._timed():
            self._walk.advance(token)

    def roll_back(self, length: int) -> None:
        """Keeps the drafts before `length`. If it fails among them, `kept` says where."""
        with self._timed():
            self._walk.keep(length)

    def is_complete(self) -> bool:
        return self._walk.glance().stopped

    def may_end(self) -> bool:
        return self._walk.glance().accepting

    def forced_tokens(self) -> list[int]:
        return self._look().forced

    def allows(self, token: int) -> bool:
        return bool(int(self.mask()[token // 32]) >> token % 32 & 1)

    def mask(self) -> Array:
        return np.frombuffer(self._look().mask, np.uint32)

    def _look(self) -> Place:
        if (place := self._walk.glance()).mask:
            return place
        with self._timed():
            return self._walk.look()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        finally:
            self.seconds += time.thread_time() - started
