"""A call as XML text: a tag for the function, and in it a tag for each parameter."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from paceline.router.formats.call_syntax import CallPiece, CallReader, lark_literal
from paceline.router.formats.syntaxes.parameters import OpenCall, parameter_rules
from paceline.router.formats.tool_set import ToolSet

_LONGEST_TAG = 300
_ESCAPE = re.compile(r"\\.")


@dataclass(frozen=True)
class XmlSyntax:
    """<{function}{joint}{quote}NAME{quote}>, and <parameter...>{padding}VALUE{padding}</...>."""

    function: str = "function"
    joint: str = "="
    quote: str = ""
    padding: str = ""

    @property
    def opener(self) -> str:
        return f"<{self.function}{self.joint}"

    @cached_property
    def tag(self) -> re.Pattern[str]:
        """At the end of a text: which tag opens and its name, or which closes."""
        kinds = f"({self.function}|parameter)"
        return re.compile(rf"<{kinds}{self.joint}([^>\n]+)>$|</{kinds}>$")

    def call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        before, after = f"<parameter{self.joint}{self.quote}", f"{self.quote}>{self.padding}"
        any_head = f"/{before}[^>\\n{self.quote}]{{1,128}}{after}/".replace("\n", r"\n")
        end = f"{self.padding}</parameter>"
        parameters, rules = parameter_rules(
            rule, tools, name, lambda key: lark_literal(before + key + after), any_head, end
        )
        head = lark_literal(f"{self.opener}{self.quote}{name}{self.quote}>\n")
        return [f'{rule}: {head} {parameters} "</{self.function}>"', *rules]


class XmlCalls(CallReader):
    """A parameter is given out when it is whole, typed by its schema."""

    def __init__(self, syntax: XmlSyntax, tools: ToolSet) -> None:
        self._syntax, self._tools = syntax, tools
        self._text = ""
        self._call: OpenCall | None = None
        self._key: str | None = None

    @property
    def in_call(self) -> bool:
        return self._call is not None

    @property
    def strayed(self) -> bool:
        start, opener = self._text.lstrip(), self._syntax.opener
        is_tag = opener.startswith(start[: len(opener)]) and "\n" not in start
        return not is_tag or len(start) > _LONGEST_TAG

    def push(self, text: str) -> Iterator[CallPiece]:
        for part in re.split("(?<=>)", text):
            self._text += part
            start = max(len(self._text) - _LONGEST_TAG, 0)
            if part.endswith(">") and (tag := self._syntax.tag.search(self._text, start)):
                yield from self._read(tag)

    def close(self) -> Iterator[CallPiece]:
        if self._key is not None:
            text = re.sub(rf"</{self._syntax.function}>\s*\Z", "", self._text)
            yield self._end_value(text, closed=False)
        yield from self._end_call()

    def _read(self, tag: re.Match[str]) -> Iterator[CallPiece]:
        (opened, name, closed), before = tag.groups(), self._text[: tag.start()]
        if self._key is not None:
            if not self._ends_value(before, opened, closed):
                return
            yield self._end_value(before, closed=closed is not None)
        if name and self._syntax.quote:
            name = name.strip("\"'") or name
        if opened == self._syntax.function:
            yield from self._end_call()
            self._call = OpenCall(self._tools, name)
            yield CallPiece(name=name)
        elif not self.in_call:
            return  # it stays in the text, which has then strayed
        elif opened == "parameter":
            self._key = name
        elif closed == self._syntax.function:
            yield from self._end_call()
        self._text = ""

    def _ends_value(self, value: str, opened: str | None, closed: str | None) -> bool:
        """If a grammar wrote the call's tags, any others are part of the value."""
        assert self._call
        if not self._call.enforced:
            return "parameter" in (opened, closed)
        padding = self._syntax.padding
        if closed != "parameter" or not value[len(padding) :].endswith(padding):
            return False
        is_json = not (padding or self._call.parameter(self._key or "").is_bare)
        return not is_json or _ESCAPE.sub("", value).count('"') % 2 == 0  # not within a string

    def _end_value(self, text: str, closed: bool) -> CallPiece:
        assert self._call
        key, self._key, padding = self._key or "", None, self._syntax.padding
        text = text.removeprefix(padding).removesuffix(padding if closed else "\n")
        return self._call.add_text(key, text)

    def _end_call(self) -> Iterator[CallPiece]:
        call, self._call = self._call, None
        if call:
            yield call.end()
