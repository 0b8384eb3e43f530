"""Qwen3-Coder and Qwen3.5: <function=NAME><parameter=KEY>... between two markers."""

import re

from paceline.router.formats.call_syntax import CallReader
from paceline.router.formats.chat_format import AddedTokens, SpelledOpener
from paceline.router.formats.marked import MarkedFormat
from paceline.router.formats.marked_reader import Unmarked
from paceline.router.formats.syntaxes.xml import XmlCalls, XmlSyntax
from paceline.router.formats.tool_set import ToolSet


class QwenCoderFormat(MarkedFormat):
    """A call is XML, with a tag for each parameter. The models sometimes forget the markers."""

    call_parsers: tuple[str, ...] = ("qwen3_coder", "qwen3_xml")
    syntax = XmlSyntax(padding="\n")
    unmarked = Unmarked(re.compile("<"), leading=False)

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls.call_closer in added and cls.syntax.opener in template

    def spelled_openers(self, tools: ToolSet) -> list[SpelledOpener]:
        return [SpelledOpener(self.syntax.opener + name, leading=False) for name in tools.callable]

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return XmlCalls(self.syntax, tools)

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        return self.syntax.call_rules(rule, name, tools)

    def _unmarked_calls(self, tools: ToolSet) -> str:
        assert self.tool_call
        more = "" if tools.single else '("\\n" call)*'
        return f'call {more} ("\\n" <[{self.tool_call.close}]>)?'
