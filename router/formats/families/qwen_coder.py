"""Qwen3-Coder and Qwen3.5: <function=NAME><parameter=KEY>... between two markers."""

import json
import re
from collections.abc import Iterator

from paceline.router.formats.call_syntax import CallPiece, CallReader, lark_literal
from paceline.router.formats.chat_format import AddedTokens, SpelledOpener
from paceline.router.formats.families.xml_parameters import (
    ANY_TEXT,
    Parameter,
    check_enforceable,
    parameters_of,
)
from paceline.router.formats.marked import MarkedFormat
from paceline.router.formats.marked_reader import Unmarked
from paceline.router.formats.tool_set import ToolSet

_FUNCTION = "<function="


class QwenCoderFormat(MarkedFormat):
    """A call is XML, with a tag for each parameter. The models sometimes forget the markers."""

    unmarked = Unmarked(re.compile("<"), leading=False)

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls.call_closer in added and _FUNCTION in template

    def spelled_openers(self, tools: ToolSet) -> list[SpelledOpener]:
        return [SpelledOpener(_FUNCTION + name, leading=False) for name in tools.callable]

    def _call_reader(self, tools: ToolSet) -> CallReader:
        return _XmlCalls(tools)

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        if name not in tools.enforced:
            rules = ANY_TEXT.rules(f"{rule}_any")
            parts = [f"(/<parameter=[^>\\n]{{1,128}}>\\n/ {rule}_any)*"]
        else:
            check_enforceable(tools, name)
            rules, parts = [], []
            for index, (key, parameter) in enumerate(parameters_of(tools, name).items()):
                rules += parameter.rules(value := f"{rule}_{index}")
                head = lark_literal(f"<parameter={key}>\n")
                parts.append(f"({head} {value}){'' if parameter.required else '?'}")
        return [f'{rule}: "{_FUNCTION}{name}>\\n" {" ".join(parts)} "</function>"', *rules]

    def _unmarked_calls(self, tools: ToolSet) -> str:
        assert self.tool_call
        more = "" if tools.single else '("\\n" call)*'
        return f'call {more} ("\\n" <[{self.tool_call.close}]>)?'


class _XmlCalls:
    """A parameter is given out when it is whole, typed by its schema."""

    _TAG = re.compile(r"<(function|parameter)=([^>\n]+)>$|</(function|parameter)>$")
    _LONGEST_TAG = 300

    def __init__(self, tools: ToolSet) -> None:
        self._tools = tools
        self._text = ""
        self._parameters: dict[str, Parameter] | None = None  # of the open function
        self._enforced = False  # a grammar wrote its tags, so any others are part of a value
        self._key: str | None = None
        self._separator = "{"

    @property
    def in_call(self) -> bool:
        return self._parameters is not None

    @property
    def strayed(self) -> bool:
        start = self._text.lstrip()
        is_tag = _FUNCTION.startswith(start[: len(_FUNCTION)]) and "\n" not in start
        return not is_tag or len(start) > self._LONGEST_TAG

    def push(self, text: str) -> Iterator[CallPiece]:
        for part in re.split("(?<=>)", text):
            self._text += part
            if tag := self._TAG.search(self._text, max(len(self._text) - self._LONGEST_TAG, 0)):
                yield from self._read(tag)

    def close(self) -> Iterator[CallPiece]:
        if self._key is not None:
            yield self._end_value(re.sub(r"</function>\s*\Z", "", self._text))
        if self.in_call:
            yield self._end_call()

    def _read(self, tag: re.Match[str]) -> Iterator[CallPiece]:
        (opened, name, closed), before = tag.groups(), self._text[: tag.start()]
        if self._key is not None:
            if self._enforced:
                ends = closed == "parameter" and before.endswith("\n") and before != "\n"
            else:
                ends = "parameter" in (opened, closed)
            if not ends:
                return  # part of the value
            yield self._end_value(before)
        if opened == "function":
            if self.in_call:
                yield self._end_call()
            yield self._start_call(name)
        elif self.in_call and opened == "parameter":
            self._key = name
        elif self.in_call and closed == "function":
            yield self._end_call()
        elif not self.in_call:
            return  # it stays in the text, which has then strayed
        self._text = ""

    def _start_call(self, name: str) -> CallPiece:
        self._enforced = name in self._tools.enforced
        self._parameters, self._separator = parameters_of(self._tools, name), "{"
        return CallPiece(name=name)

    def _end_value(self, text: str) -> CallPiece:
        parameter = (self._parameters or {}).get(self._key or "") or Parameter({}, {})
        value = parameter.as_json(text.removeprefix("\n").removesuffix("\n"), self._enforced)
        pair = f"{self._separator}{json.dumps(self._key, ensure_ascii=False)}: {value}"
        self._key, self._separator = None, ", "
        return CallPiece(arguments=pair)

    def _end_call(self) -> CallPiece:
        self._parameters = None
        return CallPiece(arguments="{}" if self._separator == "{" else "}")
