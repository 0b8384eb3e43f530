"""What the syntaxes of a tool call share, for reading calls and for writing their grammars.

A call is parsed by plain recursive descent while its text is still arriving. Each parser is a
generator that yields whenever it needs more, so it cannot tell how the text was cut.
"""

import json
import re
from collections.abc import Container, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.parsing import parse_json

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

# Models expect to indent, and write nonsense if they may not; but with no bound they pad for ever.
JSON_STYLE = {"whitespace_flexible": True, "whitespace_pattern": r"[\x20\x0A\x09]{1,32}"}
# As templates show the arguments of earlier calls.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"x-guidance": ONE_LINE, "type": "object"}
LONGEST_NAME = 128  # of a tool or a parameter
NAME_LETTER = re.compile(r"[A-Za-z0-9_.:/-]")
NAME_PATTERN = f"{NAME_LETTER.pattern}{{1,{LONGEST_NAME}}}"  # of a tool
_SPACE = re.compile(r"[ \t\r\n]")
_MOST_CLOSERS = 2  # a call's and its section's


class Unreadable(Exception):
    """The text is no call, or could be either of two."""


class CutShort(Exception):
    """The parser needs more, but a stop or a limit has ended the reply."""


class CallWriter(Protocol):
    """Takes a call as it is read."""

    @property
    def doubtful(self) -> bool:
        """Tells whether the call lacks a marker, so that it may yet prove to be text."""

    def begin(self, name: str) -> None: ...

    def write(self, arguments: str) -> None:
        """Takes more of the JSON, which cannot be taken back."""

    def finish(self, arguments: str) -> None:
        """Takes the rest of the JSON, with its last brace."""


class CallReader(Protocol):
    """Parses one syntax of a call. The folder `syntaxes` has them all."""

    start: str = ""  # what each call starts with, where one marker opens several

    def read(self, text: "Cursor", call: CallWriter) -> Reading[None]:
        """Reads one call and finishes it, or raises `Unreadable`."""


class Cursor:
    """A place in a list of *atoms*: single characters, and the whole spellings of marker tokens."""

    def __init__(self, opener: str = "", closer: str = "", *, patient: bool = False) -> None:
        self.opener, self.closer = opener, closer  # the markers around the calls
        self.patient = patient  # what follows a call may be held back until its end is certain
        self.atoms: list[str] = []
        self.position = 0
        self.in_string = False
        self._ended = self._whole = False

    def extend(self, atoms: Iterable[str]) -> None:
        self.atoms.extend(atoms)

    def end(self, *, whole: bool) -> None:
        self._ended, self._whole = True, whole

    def skip(self) -> None:
        """Passes the atom that `peek` has shown."""
        self.position += 1

    def skip_rest(self) -> None:
        self.position = len(self.atoms)

    def go_back(self, position: int) -> None:
        self.position = position

    def enter_string(self) -> None:
        """Within a string, the reply's reader keeps special tokens as text."""
        self.in_string = True

    def leave_string(self) -> None:
        self.in_string = False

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
        """Returns the next atom, which is empty once the model has ended its reply."""
        while self.position == len(self.atoms):
            if self._whole:
                return ""
            if self._ended:
                raise CutShort
            yield
        return self.atoms[self.position]

    def next(self) -> Reading[str]:
        if atom := (yield from self.peek()):
            self.position += 1
        return atom

    def take_atom(self, *options: str) -> Reading[str]:
        """Passes the next atom if it is one of these, so a marker counts only as a token."""
        atom = yield from self.peek()
        if not atom or atom not in options:
            return ""
        self.position += 1
        return atom

    def take(self, *options: str) -> Reading[str]:
        """Passes the first of these that comes next, as a token or spelled out."""
        start = self.position
        for option in filter(None, options):
            if (first := (yield from self.peek())) == option:
                self.position += 1
                return option
            if first != option[0]:
                continue
            for character in option:
                if not (yield from self.take_atom(character)):
                    break
            else:
                return option
            self.position = start
        return ""

    def comes(self, option: str) -> Reading[bool]:
        """Tells whether `take` would pass it."""
        if not option or (yield from self.peek())[:1] != option[0]:
            return False
        with self.looking_ahead():
            return bool((yield from self.take(option)))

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
        end, last = start, len(atoms)
        while end < last and len(atom := atoms[end]) == 1 and atom not in stops:
            end += 1
        self.position = end
        return self.since(start)

    def at_boundary(self) -> Reading[bool]:
        """Tells whether a marker or the reply's end comes next.

        Only a string can go on past one.
        """
        return len((yield from self.peek())) != 1 or (yield from self.comes(self.closer))

    def at_end(self, *closers: str) -> Reading[bool]:
        """Tells whether the reply has nothing more, but for markers that close a call."""
        if (first := (yield from self.peek())) not in (self.closer, *closers):
            return not first
        with self.looking_ahead():
            for _ in range(_MOST_CLOSERS):
                if (yield from self.take_atom(self.closer, *closers)):
                    yield from self.spaces()
            return not (yield from self.peek())


def read_name(text: Cursor) -> Reading[str]:
    """Passes a tool's name, if one comes next, and any space before it."""
    yield from text.spaces()
    return (yield from text.run(NAME_LETTER, LONGEST_NAME))


def json_or(text: str, fallback: Any) -> Any:
    try:
        return parse_json("", text)
    except InvalidRequest:
        return fallback


def json_string(text: str) -> str:
    return json.encoder.encode_basestring(text)


def lark_literal(text: str) -> str:
    return json_string(text)


def lark_token(token: int) -> str:
    return f"<[{token}]>"


def lark_json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema)}"
