"""What the ways of writing one call have in common, for reading them and for their grammars."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from paceline.router.core.errors import InvalidRequest
from paceline.router.core.json_input import parse_json

# Models expect to indent, and write nonsense if they may not; but with no bound they pad for ever.
JSON_STYLE = {"whitespace_flexible": True, "whitespace_pattern": r"[\x20\x0A\x09]{1,32}"}
# As templates show the arguments of earlier calls.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"x-guidance": ONE_LINE, "type": "object"}
NAME_PATTERN = r"[A-Za-z0-9_.:/-]{1,128}"  # of a tool


class CallPiece(NamedTuple):
    """What a `CallReader` has made out so far."""

    name: str = ""  # a new call starts
    arguments: str = ""  # more of its JSON


class CallReader(Protocol):
    """Reads tool calls as their text arrives, and gives each one's name and then its arguments."""

    @property
    def in_call(self) -> bool:
        """A call has its name, and has yet to end."""

    @property
    def strayed(self) -> bool:
        """Before the first name: what it has read is not how a call starts."""

    def push(self, text: str) -> Iterator[CallPiece]: ...

    def mark(self, spelling: str) -> Iterable[CallPiece]:
        """One of the format's `inner_markers` has come, as a token and not merely as text."""
        return self.push(spelling)

    def close(self) -> Iterator[CallPiece]:
        """The model is done, so whatever it left open ends here."""


def json_or(text: str, fallback: Any) -> Any:
    try:
        return parse_json("", text)
    except InvalidRequest:
        return fallback


def lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def lark_token(token: int) -> str:
    return f"<[{token}]>"


def lark_json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema)}"
