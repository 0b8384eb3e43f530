"""Follows a sequence through its grammar.

Invariant: every mask, and the token at which the grammar fails, depend on the kept tokens alone.

llguidance charges only for work that its lexer has not cached. A matcher's copies share that lexer,
and its failure, and after a rollback it can repeat a mask of the abandoned branch. So a sequence
compiles two matchers of its own, and rolls neither back. The judge has one history: a mask at every
place, then the token kept there. The scout runs ahead over drafts, and its failure only ends them.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from paceline.common.grammars import GrammarCompiler, GrammarError, matcher_error
from paceline.kernels.interface.transfers import Array

_MAX_FORCED_TOKENS = 16_384  # llguidance tokenises all the forced text again at every token


@dataclass
class _Place:
    """What the grammar says after some tokens. `mask` and `forced` are empty until looked at."""

    stopped: bool
    accepting: bool
    mask: bytes = b""
    forced: list[int] = field(default_factory=list)


class _Tried(NamedTuple):
    """A draft that the scout has taken, and the place after it."""

    token: int
    place: _Place


def _glance(matcher: LLMatcher) -> _Place:
    place = _Place(matcher.is_stopped(), matcher.is_accepting())
    if matcher.is_error():
        raise matcher_error(matcher)
    return place


def _look(matcher: LLMatcher, place: _Place) -> _Place:
    if not place.mask:
        mask = matcher.compute_bitmask()  # first: it releases the GIL, and does most of the work
        forced = matcher.compute_ff_tokens()
        if matcher.is_error():
            raise matcher_error(matcher)
        if len(forced) > _MAX_FORCED_TOKENS:
            raise GrammarError(f"it forces more than {_MAX_FORCED_TOKENS} tokens in a row")
        place.mask, place.forced = mask, forced
    return place


class GrammarWalk:
    """Steers the two matchers. It keeps all tokens but those between `start_drafts` and `keep`."""

    def __init__(self, compiler: GrammarCompiler, source: str) -> None:
        self._judge, self._scout = compiler.compile(source), compiler.compile(source)
        self._place = _glance(self._judge)
        self.kept = 0  # tokens given to the judge, with any that it refused
        self._drafting = False
        self._depth = 0  # drafts taken
        # The last drafts tried from here, as a step goes over them twice, and the scout after them.
        self._tried: list[_Tried] = []
        self._ahead: LLMatcher | None = None

    def glance(self) -> _Place:
        """Returns the present place, without paying for its mask."""
        return self._tried[self._depth - 1].place if self._depth else self._place

    def look(self) -> _Place:
        return self.glance() if self._depth else _look(self._judge, self._place)

    def start_drafts(self) -> None:
        self._drafting = True

    def advance(self, token: int) -> None:
        if not self._drafting:
            self._keep_one(token)
            return
        if self._depth == len(self._tried) or self._tried[self._depth].token != token:
            self._try(token)
        self._depth += 1

    def keep(self, length: int) -> None:
        """Ends the drafts, and keeps those within the first `length` tokens. The judge may fail."""
        drafts = [token for token, _ in self._tried[: length - self.kept]]
        self._drafting, self._depth = False, 0
        for token in drafts:
            self._keep_one(token)
            self.look()

    def _keep_one(self, token: int) -> None:
        self.look()
        self.kept, self._tried, self._ahead = self.kept + 1, [], None
        self._judge.consume_token(token)
        self._place = _glance(self._judge)
        self._scout.consume_token(token)

    def _try(self, token: int) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead is None or self._depth < len(self._tried):
            del self._tried[self._depth :]
            ahead = self._scout.deep_copy()
            for draft, _ in self._tried:
                ahead.consume_token(draft)
        ahead.consume_token(token)
        place = _look(ahead, _glance(ahead))
        # A lexer that gives out amid forced text says so only at the next token.
        if place.forced and not (probe := ahead.deep_copy()).consume_token(place.forced[0]):
            raise matcher_error(probe)
        self._tried.append(_Tried(token, place))
        self._ahead = ahead


class Grammar:
    """Says what the grammar allows next, and times its own work.

    It knows nothing of the end-of-sequence token, beyond whether the text may end here.
    """

    def __init__(self, compiler: GrammarCompiler, source: str) -> None:
        self._walk = GrammarWalk(compiler, source)
        self.seconds = 0.0  # of processor time since `take_seconds`

    @property
    def kept(self) -> int:
        return self._walk.kept

    def take_seconds(self) -> float:
        seconds, self.seconds = self.seconds, 0.0
        return seconds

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

    def _look(self) -> _Place:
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
