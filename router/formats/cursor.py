"""Lets a call be parsed by plain recursive descent while its text is still arriving.

A parser is a generator that yields whenever it needs more. It cannot tell how the text was cut.
"""

import re
from collections.abc import Container, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

_SPACE = re.compile(r"[ \t\r\n]")
_MOST_CLOSERS = 2  # a call's and its section's


class Unreadable(Exception):
    """The text is no call, or could be either of two."""


class CutShort(Exception):
    """The parser needs more, but a stop or a limit has ended the reply."""


class Cursor:
    """A place in a list of *atoms*: single characters, and the whole spellings of marker tokens."""

    def __init__(self, opener: str = "", closer: str = "", *, patient: bool = False) -> None:
        self.opener, self.closer = opener, closer  # the markers around the calls
        self.patient = patient  # what follows a call may be held back until its end is certain
        self.atoms: list[str] = []
        self.position = 0
        self.in_string = False
        self._ended = self._whole = False

    def end(self, *, whole: bool) -> None:
        self._ended, self._whole = True, whole

    def since(self, start: int) -> str:
        return "".join(self.atoms[start : self.position])

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        start = self.position
        try:
            yield
        finally:
            self.position = start

    def peek(self) -> Reading[str]:
        """The next atom. It is empty once the model has ended its reply."""
        while self.position == len(self.atoms):
            if self._whole:
                return ""
            if self._ended:
                raise CutShort
            yield
        return self.atoms[self.position]

    def next(self) -> Reading[str]:
        atom = yield from self.peek()
        self.position += bool(atom)
        return atom

    def take_atom(self, *options: str) -> Reading[str]:
        """Passes the next atom if it is one of these, so a marker counts only as a token."""
        atom = yield from self.peek()
        return (yield from self.next()) if atom in options else ""

    def take(self, *options: str) -> Reading[str]:
        """Passes the first of these that comes next, as a token or spelled out."""
        start = self.position
        for option in filter(None, options):
            if (yield from self.take_atom(option)):
                return option
            for character in option:
                if not (yield from self.take_atom(character)):
                    break
            else:
                return option
            self.position = start
        return ""

    def run(self, kind: re.Pattern[str], most: float = float("inf")) -> Reading[str]:
        """Passes characters of a kind."""
        start = self.position
        while self.position - start < most and kind.fullmatch((yield from self.peek())):
            self.position += 1
        return self.since(start)

    def spaces(self) -> Reading[str]:
        return self.run(_SPACE)

    def some(self, stops: Container[str]) -> Reading[str]:
        """Passes the characters that have come so far, up to a marker or one of the stops."""
        yield from self.peek()
        atoms, start = self.atoms, self.position
        end = start
        while end < len(atoms) and len(atoms[end]) == 1 and atoms[end] not in stops:
            end += 1
        self.position = end
        return self.since(start)

    def at_boundary(self) -> Reading[bool]:
        """Whether a marker or the reply's end comes next. Outside a string, no value goes on."""
        with self.looking_ahead():
            return len((yield from self.peek())) != 1 or bool((yield from self.take(self.closer)))

    def at_end(self, *closers: str) -> Reading[bool]:
        """Whether the reply has nothing more, but for markers that close a call."""
        with self.looking_ahead():
            for _ in range(_MOST_CLOSERS):
                if (yield from self.take_atom(self.closer, *closers)):
                    yield from self.spaces()
            return not (yield from self.peek())
