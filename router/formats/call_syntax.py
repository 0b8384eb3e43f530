"""What the ways of writing one call have in common, for reading them and for their grammars."""

import json
import re
from typing import Any, NamedTuple, Protocol

from paceline.router.core.errors import InvalidRequest
from paceline.router.core.json_input import parse_json
from paceline.router.formats.cursor import Cursor, Reading

# Models expect to indent, and write nonsense if they may not; but with no bound they pad for ever.
JSON_STYLE = {"whitespace_flexible": True, "whitespace_pattern": r"[\x20\x0A\x09]{1,32}"}
# As templates show the arguments of earlier calls.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"x-guidance": ONE_LINE, "type": "object"}
LONGEST_NAME = 128  # of a tool or a parameter
NAME_LETTER = re.compile(r"[A-Za-z0-9_.:/-]")
NAME_PATTERN = f"{NAME_LETTER.pattern}{{1,{LONGEST_NAME}}}"  # of a tool


class CallPiece(NamedTuple):
    """More of a call."""

    name: str = ""  # a new call starts
    arguments: str = ""  # more of its JSON
    is_last: bool = False  # it has been read whole


class CallWriter(Protocol):
    """Takes a call as it is made out."""

    @property
    def doubtful(self) -> bool:
        """No marker has promised a call."""

    def begin(self, name: str) -> None: ...

    def write(self, arguments: str) -> None:
        """More of the JSON, which cannot be taken back."""

    def finish(self, arguments: str) -> None:
        """The rest of it, with the last brace."""


class CallReader(Protocol):
    """One way to spell a call."""

    start: str = ""  # what each call starts with, where one marker opens several

    def read(self, text: Cursor, call: CallWriter) -> Reading[None]:
        """Reads one call and finishes it, or raises `Unreadable`."""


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
    return json.dumps(text, ensure_ascii=False)


def lark_literal(text: str) -> str:
    return json_string(text)


def lark_token(token: int) -> str:
    return f"<[{token}]>"


def lark_json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema)}"
