"""Turns JSON as models write it into JSON, as it arrives. What is valid passes unchanged.

It mends the slips that have one reading: Python's literals and quotes, bare keys, a comma too many
or one too few between members, raw control characters, unknown escapes and missing last brackets.
"""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress

from paceline.router.frontend.formats.call_syntax import (
    LONGEST_NAME,
    Cursor,
    CutShort,
    Reading,
    Unreadable,
    json_string,
)
from paceline.router.frontend.parsing import MAX_NESTING

Write = Callable[[str], None]

QUOTES = ('"', "'")
# Some templates print Python's spellings, so the models write them too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD = re.compile(r"[\w$.+-]")
_HEX = re.compile("[0-9a-fA-F]")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_PYTHON_ESCAPES = {"x": 2, "U": 8}  # and how many digits follow


class LooseJson:
    """Keys and punctuation are held until a value follows, so a failure leaves little written.

    `closer` is a tag that follows the value, besides the cursor's own.
    """

    quotes: tuple[str, ...] = QUOTES
    comma = ","

    def __init__(self, text: Cursor, write: Write, closer: str = "") -> None:
        self._text, self._write_out, self._closer = text, write, closer
        self._held: list[str] = []
        self._closers: list[str] = []  # of the open brackets

    def read(self) -> Reading[str]:
        """Reads one value, and returns its last brackets instead of writing them."""
        yield from self._value()
        return "".join(self._held)

    def read_key(self) -> Reading[str]:
        """Reads a key, with its colon and the space around that."""
        if (yield from self._text.peek()) in self.quotes:
            spelled = yield from self._whole_string()
        else:
            spelled = json_string((yield from self._bare_key()))
        self._held += [spelled, (yield from self._colon())]
        return str(json.loads(spelled))

    def _write(self, text: str) -> None:
        self._write_out("".join(self._held) + text)
        self._held.clear()

    def _value(self) -> Reading[None]:
        first = yield from self._text.peek()
        if first in _CLOSERS:
            yield from self._container(is_object=first == "{")
        elif first in self.quotes:
            yield from self._string(self._write)
        else:
            self._write((yield from self._bare_value()))

    def _container(self, *, is_object: bool) -> Reading[None]:
        text = self._text
        self._closers.append(_CLOSERS[(yield from text.next())])
        if len(self._closers) > MAX_NESTING:
            raise Unreadable
        self._held.append("{" if is_object else "[")
        gap, is_due = (yield from self._gap()), True  # an item is, after a bracket or a comma
        while not (yield from text.take_atom(self._closers[-1])):
            if (yield from self._at_boundary()):
                if is_due:
                    raise Unreadable
                break
            if not (is_due or is_object or (yield from self._starts_item())):
                raise Unreadable
            self._held.append(gap if is_due else ", ")
            yield from self._member() if is_object else self._value()
            gap = yield from self._gap()
            if is_due := bool((yield from text.take_atom(","))):
                gap += self.comma + (yield from self._gap())
        self._held += [gap.replace(self.comma, ""), "}" if is_object else "]"]
        self._closers.pop()

    def _member(self) -> Reading[None]:
        yield from self.read_key()
        yield from self._value()

    def _starts_item(self) -> Reading[bool]:
        """Tells whether an item starts despite a missing comma.

        A plain quote may lack an escape.
        """
        first = yield from self._text.peek()
        return first == "{" or (first in self.quotes and first not in QUOTES)

    def _at_boundary(self) -> Reading[bool]:
        text = self._text
        if (yield from text.peek()) in self.quotes:
            return False
        return (yield from text.at_boundary()) or (yield from text.comes(self._closer))

    def _gap(self) -> Reading[str]:
        return self._text.spaces()

    def _colon(self) -> Reading[str]:
        before = yield from self._gap()
        if not (yield from self._text.take_atom(":")):
            raise Unreadable
        return f"{before}:{(yield from self._gap())}"

    def _bare_key(self) -> Reading[str]:
        if key := (yield from self._text.run(_WORD, LONGEST_NAME)):
            return key
        raise Unreadable

    def _bare_value(self) -> Reading[str]:
        start = self._text.position
        if scalar := (yield from self._scalar()):
            return scalar
        self._text.go_back(start)
        raise Unreadable

    def _scalar(self) -> Reading[str]:
        """Passes a word. It gives nothing unless that is a number or a literal."""
        return as_scalar((yield from self._text.run(_WORD)))

    def _whole_string(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._string(parts.append)
        return "".join(parts)

    def _string(self, write: Write) -> Reading[None]:
        """Reads a string. One left open is closed, unless it may have swallowed the call's end."""
        text = self._text
        quote = yield from text.next()
        stops = (quote, "\\") if quote in QUOTES else ()
        start = text.position
        text.enter_string()
        write('"')
        while True:
            if plain := (yield from text.some(stops)):
                write(json_string(plain)[1:-1])
            elif (yield from text.at_end(self._closer)):
                _check_unclosed(text.atoms[start : text.position])
                break
            elif (atom := (yield from text.next())) == "\\":
                write((yield from self._escape(quote)))
            elif atom == quote and (yield from self._ends_string(quote)):
                break
            else:
                write(json_string(atom)[1:-1])
        text.leave_string()
        write('"')

    def _ends_string(self, quote: str) -> Reading[bool]:
        """Only JSON's own quote is always escaped within a string. Others go by what follows."""
        if quote == '"':
            return True
        with self._text.looking_ahead():
            yield from self._text.spaces()
            if (yield from self._text.take_atom(quote)):
                return not (yield from self._follows_value())
            return (yield from self._follows_value())

    def _follows_value(self) -> Reading[bool]:
        text = self._text
        with text.looking_ahead():
            yield from text.spaces()
            if (yield from text.at_end(self._closer)) or (yield from text.take_atom(*":}])")):
                return True
            if (yield from text.take_atom(",")):
                return self._closers[-1:] != ["}"] or (yield from self._may_follow_comma())
            yield from text.run(_WORD, LONGEST_NAME)
            return (yield from text.peek()) == ":"

    def _may_follow_comma(self) -> Reading[bool]:
        """Tells whether what comes next can follow a comma in an object."""
        text = self._text
        yield from text.spaces()
        if (yield from text.peek()) in ("}", *self.quotes):
            return True
        with suppress(Unreadable):
            yield from self._bare_key()
            yield from self._colon()
            return True
        return False

    def _escape(self, quote: str) -> Reading[str]:
        """Reads what follows a backslash. One that starts no escape stands for itself."""
        text, start = self._text, self._text.position
        letter = yield from text.next()
        if letter == "'":
            return letter
        if len(letter) == 1 and letter in '"\\/bfnrt':
            return "\\" + letter
        if letter == "u" and len(digits := (yield from text.run(_HEX, 4))) == 4:
            return "\\u" + digits
        if quote == "'" and (count := _PYTHON_ESCAPES.get(letter)):
            digits = yield from text.run(_HEX, count)
            if len(digits) == count and int(digits, 16) <= sys.maxunicode:
                return json.dumps(chr(int(digits, 16)))[1:-1]
        text.go_back(start)
        return "\\\\"


def as_scalar(word: str) -> str:
    """Returns a number or a literal as JSON, and any other word as an empty string."""
    word = PYTHON_WORDS.get(word, word)
    return word if _SCALAR.fullmatch(word) else ""


def _check_unclosed(atoms: list[str]) -> None:
    written = "".join(atoms).rstrip()
    if not written or written[-1] in "}])`" or any(len(atom) > 1 for atom in atoms):
        raise Unreadable


def read_value(text: Cursor) -> Reading[str]:
    """Reads one value, and returns it as JSON."""
    parts: list[str] = []
    parts.append((yield from LooseJson(text, parts.append).read()))
    return "".join(parts)


def mended(written: str) -> str:
    """Returns the text as JSON if it is one whole value and no more, or else an empty string."""
    text = Cursor()
    text.extend(f"{written.strip()} ")
    text.end(whole=False)
    try:
        next(read_value(text))
    except StopIteration as done:
        return str(done.value) if text.position == len(text.atoms) - 1 else ""
    except (Unreadable, CutShort):
        pass
    return ""
