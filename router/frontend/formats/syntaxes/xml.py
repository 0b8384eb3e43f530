"""Reads calls that are XML text: a tag for the function, and in it a tag for each parameter."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from paceline.router.frontend.formats.call_syntax import (
    LONGEST_NAME,
    Cursor,
    Reading,
    lark_literal,
)
from paceline.router.frontend.formats.syntaxes.parameters import parameter_rules
from paceline.router.frontend.formats.syntaxes.tagged_calls import OpenCall, TaggedCalls
from paceline.router.frontend.formats.tool_set import ToolSet

_IN_A_TAG = re.compile(r"[^>\n]")


@dataclass(frozen=True)
class XmlSyntax:
    """Spells one dialect. A call opens with <{function}{joint}{quote}NAME{quote}>.

    Each value has `padding` at both ends, inside its <parameter...> and </parameter>.
    """

    function: str = "function"
    joint: str = "="
    quote: str = ""
    padding: str = ""

    @property
    def opener(self) -> str:
        return f"<{self.function}{self.joint}"

    def call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        before, after = f"<parameter{self.joint}{self.quote}", f"{self.quote}>{self.padding}"
        any_head = f"/{before}[^>\\n{self.quote}]{{1,128}}{after}/".replace("\n", r"\n")
        end = f"{self.padding}</parameter>"
        parameters, rules = parameter_rules(
            rule, tools, name, lambda key: lark_literal(before + key + after), any_head, end
        )
        head = lark_literal(f"{self.opener}{self.quote}{name}{self.quote}>\n")
        return [f'{rule}: {head} {parameters} "</{self.function}>"', *rules]


class XmlCalls(TaggedCalls):
    """Models mix the dialects, so a tag may name its function or its key in any of their ways."""

    end_value = "</parameter>"
    tag_start = "<"

    def __init__(self, syntax: XmlSyntax, tools: ToolSet) -> None:
        super().__init__(tools)
        self._syntax, self.padding = syntax, syntax.padding
        self.start, self.end_call = syntax.opener, f"</{syntax.function}>"

    def take_tag(self, text: Cursor, tag: str) -> Reading[str]:
        return text.take(tag)

    def take_head(self, text: Cursor) -> Reading[str]:
        offered = self.tools.callable
        return self._take_opening(text, self._syntax.function, lambda name: name in offered)

    def take_key(self, text: Cursor, call: OpenCall) -> Reading[str]:
        return self._take_opening(text, "parameter", call.is_due)

    def _take_opening(
        self, text: Cursor, kind: str, is_expected: Callable[[str], bool]
    ) -> Reading[str]:
        start = text.position
        if opening := (yield from text.take(f"<{kind}=", f"<{kind} name=", f"<{kind} ")):
            name = yield from text.run(_IN_A_TAG, LONGEST_NAME + len('""'))
            if self._syntax.quote:
                name = name.strip("\"'") or name
            plain = name if is_expected(name) else name.strip(" \"'")
            is_closed = yield from text.take_atom(">")
            if plain and is_expected(plain) and (is_closed or (yield from text.peek()) == "\n"):
                return plain
            if name and is_closed and opening.endswith("="):
                return name
        text.go_back(start)
        return ""
