"""MiMo-V2: Qwen's XML, with no newlines around a value or between calls."""

import re

from paceline.router.formats.chat_format import AddedTokens
from paceline.router.formats.families.qwen_coder import QwenCoderFormat
from paceline.router.formats.syntaxes.xml import XmlSyntax

_UNPADDED_EXAMPLE = re.compile(r"<parameter=\w+>\w")


class MimoFormat(QwenCoderFormat):
    """A value keeps the newlines at its ends."""

    call_parsers = ("mimo", "qwen3_xml", "qwen3_coder")
    syntax = XmlSyntax()

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return super().matches(added, template) and bool(_UNPADDED_EXAMPLE.search(template))

    def _around_calls(self) -> tuple[str, str, str]:
        first, _, last = super()._around_calls()
        return first, f'"\\n"? {self._marker} {first}', last
