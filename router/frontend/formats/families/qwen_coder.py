"""The formats of Qwen3-Coder, Qwen3.5 and MiMo-V2, whose calls are XML.

Qwen writes <function=NAME><parameter=KEY>... between two markers. MiMo writes the same with no
newlines around a value or between calls.
"""

import re

from paceline.router.frontend.formats.call_syntax import CallReader
from paceline.router.frontend.formats.chat_format import AddedTokens, SpelledOpener
from paceline.router.frontend.formats.marked import CallLayout, MarkedFormat
from paceline.router.frontend.formats.marked_reader import Unmarked
from paceline.router.frontend.formats.syntaxes.xml import XmlCalls, XmlSyntax
from paceline.router.frontend.formats.tool_set import ToolSet

_UNPADDED_EXAMPLE = re.compile(r"<parameter=\w+>\w")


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


class MimoFormat(QwenCoderFormat):
    """A value keeps the newlines at its ends."""

    call_parsers = ("mimo", "qwen3_xml", "qwen3_coder")
    syntax = XmlSyntax()

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return super().matches(added, template) and bool(_UNPADDED_EXAMPLE.search(template))

    def _call_layout(self) -> CallLayout:
        first, _, last = super()._call_layout()
        return CallLayout(first, f'"\\n"? {self._marker} {first}', last)
