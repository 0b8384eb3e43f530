"""A call's arguments as one JSON object."""

import re
from contextlib import suppress

from paceline.router.formats.call_syntax import CallWriter, json_or
from paceline.router.formats.cursor import Cursor, CutShort, Reading, Unreadable
from paceline.router.formats.syntaxes.loose_json import (
    QUOTES,
    LooseJson,
    Write,
    mended,
    read_value,
)

FENCES = ("```json", "```")
_SPARE_BRACKET = re.compile(r"[}\])]")


def read_arguments(text: Cursor, write: Write, closer: str = "") -> Reading[str]:
    """Returns what it has not written. Models also put the object in a string, or null for none."""
    if (yield from text.peek()) == "{":
        return (yield from LooseJson(text, write, closer).read())
    written = yield from read_value(text)
    if written in ("null", '""', "[]"):
        return "{}"
    inner = json_or(written, None)
    if isinstance(inner, str) and (arguments := mended(inner)).startswith("{"):
        return arguments
    raise Unreadable


def read_lone_arguments(text: Cursor, call: CallWriter, closer: str = "") -> Reading[None]:
    """Finishes a call that has nothing else after its name. It may be fenced, or be left out."""
    yield from text.spaces()
    yield from text.take(*FENCES)
    yield from text.spaces()
    rest = "{}"
    if not ((yield from text.at_boundary()) or (yield from text.take(FENCES[-1]))):
        rest = yield from read_arguments(text, call.write, closer)
    yield from pass_closers(text, refused=(*QUOTES, "{"))
    with suppress(CutShort):
        yield from text.spaces()
        yield from text.take_atom(closer)
    call.finish(rest)


def pass_closers(text: Cursor, refused: tuple[str, ...]) -> Reading[None]:
    """Passes spare brackets and a fence. If more arguments follow, a brace came too early."""
    with suppress(CutShort):
        yield from text.run(_SPARE_BRACKET)
        start = text.position
        yield from text.spaces()
        if not (yield from text.take(FENCES[-1])) or (yield from text.peek()).isalpha():
            text.position = start
        with text.looking_ahead():
            yield from text.spaces()
            has_comma = yield from text.take(",")
            yield from text.spaces()
            first = yield from text.peek()
            if first in refused or (has_comma and first.isalpha()):
                raise Unreadable
