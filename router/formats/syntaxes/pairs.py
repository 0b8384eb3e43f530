"""A call as its name, and then each key and each value between marker tokens of their own."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from paceline.router.formats.call_syntax import (
    NAME_PATTERN,
    CallPiece,
    CallReader,
    lark_literal,
    lark_token,
)
from paceline.router.formats.chat_format import AddedTokens
from paceline.router.formats.syntaxes.parameters import OpenCall, parameter_rules
from paceline.router.formats.tool_set import ToolSet

NEWLINE = '"\\n"?'  # in Lark; some releases put one between the parts
_NAME_SO_FAR = re.compile(rf"\s*(?:({NAME_PATTERN})\s*)?")


class PairMarkers(NamedTuple):
    """Their spellings."""

    call: str = "<tool_call>"
    end_call: str = "</tool_call>"
    key: str = "<arg_key>"
    end_key: str = "</arg_key>"
    value: str = "<arg_value>"
    end_value: str = "</arg_value>"

    def pair_rules(
        self, rule: str, name: str, tools: ToolSet, added: AddedTokens
    ) -> tuple[str, list[str]]:
        """Lark for a call's keys and values, and the rules that it refers to."""
        opens, closes, value = (lark_token(added[e]) for e in (self.key, self.end_key, self.value))

        def head(key: str) -> str:
            return f"{opens} {key} {closes} {NEWLINE} {value}"

        any_head, end = head(r"/[^\n]{1,128}/"), added[self.end_value]
        return parameter_rules(
            rule, tools, name, lambda key: head(lark_literal(key)), any_head, end, NEWLINE
        )


class PairCalls(CallReader):
    """A name ends at the next marker. A parameter is given out when it is whole."""

    def __init__(self, markers: PairMarkers, tools: ToolSet) -> None:
        self._markers, self._tools = markers, tools
        self._call: OpenCall | None = None
        self._text = self._key = ""  # the former since the last marker
        self._in_value = self._nameless = False

    @property
    def in_call(self) -> bool:
        return self._call is not None

    @property
    def strayed(self) -> bool:
        return self._nameless or not _NAME_SO_FAR.fullmatch(self._text)

    def push(self, text: str) -> Iterator[CallPiece]:
        self._text += text
        yield from ()

    def mark(self, spelling: str) -> Iterator[CallPiece]:
        markers = self._markers
        if self._in_value and spelling not in (markers.end_value, markers.end_call):
            self._text += spelling
            return
        text, self._text = self._text, ""
        if spelling == markers.call:
            self._nameless = bool(text.strip()) and not self._call
        elif not (self._call or self._nameless):
            yield from self._start_call(text)
        if (call := self._call) is None:
            return
        if self._in_value:
            yield call.add_text(self._key, text)
        elif spelling == markers.end_key:
            self._key = text if call.enforced else text.strip()
        self._in_value = spelling == markers.value
        if spelling in (markers.call, markers.end_call):
            self._call = None
            yield call.end()

    def close(self) -> Iterator[CallPiece]:
        """A lone word is a call only if it is a tool's name, or a marker follows it."""
        if self._call or self._text.strip() in self._tools.callable:
            yield from self.mark(self._markers.end_call)

    def _start_call(self, text: str) -> Iterator[CallPiece]:
        found = _NAME_SO_FAR.fullmatch(text)
        if found and found[1]:
            self._call = OpenCall(self._tools, found[1])
            yield CallPiece(name=found[1])
        else:
            self._nameless = True
