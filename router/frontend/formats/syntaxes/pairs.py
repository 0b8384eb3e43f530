"""Reads calls that are a name, and then each key and value between marker tokens of their own."""

import re
from typing import NamedTuple

from paceline.router.frontend.formats.call_syntax import (
    LONGEST_NAME,
    Cursor,
    Reading,
    lark_literal,
    lark_token,
    read_name,
)
from paceline.router.frontend.formats.chat_format import AddedTokens
from paceline.router.frontend.formats.syntaxes.parameters import parameter_rules
from paceline.router.frontend.formats.syntaxes.tagged_calls import OpenCall, TaggedCalls
from paceline.router.frontend.formats.tool_set import ToolSet

NEWLINE = '"\\n"?'  # in Lark; some releases put one between the parts
_CHARACTER = re.compile(".", re.DOTALL)
_LETTER = re.compile(r"[\w.-]")


class PairMarkers(NamedTuple):
    """The spellings of the marker tokens of one call."""

    call: str = "<tool_call>"
    end_call: str = "</tool_call>"
    key: str = "<arg_key>"
    end_key: str = "</arg_key>"
    value: str = "<arg_value>"
    end_value: str = "</arg_value>"

    def pair_rules(
        self, rule: str, name: str, tools: ToolSet, added: AddedTokens
    ) -> tuple[str, list[str]]:
        """Writes Lark for a call's keys and values, and the rules that it refers to."""
        opens, closes, value = (lark_token(added[e]) for e in (self.key, self.end_key, self.value))

        def head(key: str) -> str:
            return f"{opens} {key} {closes} {NEWLINE} {value}"

        any_head, end = head(r"/[^\n]{1,128}/"), added[self.end_value]
        return parameter_rules(
            rule, tools, name, lambda key: head(lark_literal(key)), any_head, end, NEWLINE
        )


class PairCalls(TaggedCalls):
    """The tags are tokens. Spelled out, they are text."""

    def __init__(self, markers: PairMarkers, tools: ToolSet) -> None:
        super().__init__(tools)
        self._markers, self.start = markers, markers.call
        self.end_value, self.end_call = markers.end_value, markers.end_call

    def take_tag(self, text: Cursor, tag: str) -> Reading[str]:
        return text.take_atom(tag)

    def take_head(self, text: Cursor) -> Reading[str]:
        """A word is a name only if a marker, or the reply's end, follows it."""
        start = text.position
        yield from text.take_atom(self.start)
        name = yield from read_name(text)
        yield from text.spaces()
        after = yield from text.peek()
        if not name or len(after) == 1:
            text.go_back(start)
            return ""
        if after not in (*self._markers, text.opener, text.closer):
            yield from text.next()  # a separator
        return name

    def take_key(self, text: Cursor, call: OpenCall) -> Reading[str]:
        """Any one of its three markers may be missing."""
        markers, start = self._markers, text.position
        opened = yield from text.take_atom(markers.key)
        key = yield from text.run(_CHARACTER if opened else _LETTER, LONGEST_NAME)
        closed = yield from text.take_atom(markers.end_key)
        yield from text.spaces()
        has_value = yield from text.take_atom(markers.value)
        key = key if self.tools.enforced else key.strip()
        missing = [opened, closed, has_value].count("")
        if key and (not missing or (missing == 1 and (opened or call.is_due(key)))):
            return key
        text.go_back(start)
        return ""
