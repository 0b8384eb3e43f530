"""A call written as {"name": ..., "arguments": ...}."""

from typing import Any

from paceline.router.formats.call_syntax import (
    ANY_OBJECT,
    CallReader,
    CallWriter,
    json_or,
    lark_json,
    lark_literal,
)
from paceline.router.formats.cursor import Cursor, Reading, Unreadable
from paceline.router.formats.syntaxes.json_arguments import FENCES, pass_closers, read_arguments
from paceline.router.formats.syntaxes.loose_json import QUOTES, LooseJson, read_value

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_IGNORED = ("type", "id")


def json_call_rules(rule: str, heads: list[str], schema: dict[str, Any] | None) -> list[str]:
    """`heads` are the ways to write all before the arguments. No schema allows any object."""
    head = " | ".join(map(lark_literal, heads))
    return [f'{rule}: ({head}) {rule}_of "}}"', f"{rule}_of: {lark_json(schema or ANY_OBJECT)}"]


class JsonCalls(CallReader):
    """Objects with a name and arguments, in either order, alone or in a list."""

    def __init__(self, spelled_marker: str = "") -> None:
        self._spelled_marker = spelled_marker

    def read(self, text: Cursor, call: CallWriter) -> Reading[None]:
        for prelude in (self._spelled_marker,), () if call.doubtful else FENCES, ("[",):
            yield from text.spaces()
            yield from text.take(*prelude)
        yield from text.spaces()
        if not (yield from text.take("{")):
            raise Unreadable
        if not call.doubtful:
            yield from text.take("{")  # an early template of Qwen's shows the braces doubled
        rest = yield from self._read_members(text, call)
        yield from pass_closers(text, refused=QUOTES)
        call.finish(rest)

    def _read_members(self, text: Cursor, call: CallWriter) -> Reading[str]:
        """Returns what is unwritten of the arguments. An unknown key might be one of them."""
        is_named = False
        unwritten: list[str] = []
        while not (closer := (yield from _take_closer(text))):
            if (yield from text.at_boundary()):
                break
            key = yield from LooseJson(text, unwritten.append).read_key()
            if key in _ARGUMENTS and not unwritten:
                write = call.write if is_named else unwritten.append
                unwritten.append((yield from read_arguments(text, write)))
            elif key == "name" and not is_named:
                name = json_or((yield from read_value(text)), None)
                if not (name and isinstance(name, str)):
                    raise Unreadable
                call.begin(name)
                is_named = True
            elif key in _IGNORED:
                yield from read_value(text)
            else:
                raise Unreadable
        if not (is_named and (unwritten or closer)):
            raise Unreadable
        return "".join(unwritten) or "{}"


def _take_closer(text: Cursor) -> Reading[str]:
    """A list's bracket closes a call that lacks its brace."""
    yield from text.spaces()
    yield from text.take(",")
    yield from text.spaces()
    return (yield from text.take("}", "]"))
