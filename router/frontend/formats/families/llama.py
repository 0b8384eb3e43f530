"""Llama 3.1 to 3.3: a bare {"name": ..., "parameters": ...}, perhaps after <|python_tag|>."""

import re
from typing import Any

from paceline.router.frontend.formats.call_syntax import JSON_STYLE, ONE_LINE, lark_json
from paceline.router.frontend.formats.chat_format import AddedTokens, SpelledOpener
from paceline.router.frontend.formats.marked import CallLayout, MarkedFormat
from paceline.router.frontend.formats.marked_reader import Unmarked
from paceline.router.frontend.formats.syntaxes.json_calls import json_call_rules
from paceline.router.frontend.formats.tool_set import ToolSet

# The template asks for the first. The models also copy the tools' own "type".
_HEADS = ('{"name": "', '{"type": "function", "name": "')


class LlamaFormat(MarkedFormat):
    """An answer that starts as a JSON object, and names an offered tool, is a call."""

    call_parsers = ("llama3_json",)
    call_openers = ("<|python_tag|>",)
    marks_calls = False
    unmarked = Unmarked(re.compile(r"[\s{]"), leading=True)

    @classmethod
    def matches(cls, added: AddedTokens, template: str) -> bool:
        return cls.call_openers[0] in added and '"parameters": ' in template

    def spelled_openers(self, tools: ToolSet) -> list[SpelledOpener]:
        return [
            SpelledOpener(head + name, leading=True) for name in tools.callable for head in _HEADS
        ]

    def call_grammar(self, tools: ToolSet, answer: dict[str, Any] | None) -> str:
        if answer is None:
            return super().call_grammar(tools, answer)
        # The lexer never goes back, so it must split a call's first bytes as it does an answer's.
        calls = (lark_json(_whole_call(name, schema)) for name, schema in tools.enforced.items())
        rules = {f"call{index}": call for index, call in enumerate(calls)}
        lines = [f"start: answer | {self._marker}? ({' | '.join(rules)})"]
        lines += [f"{name}: {rule}" for name, rule in rules.items()]
        return "\n".join([*lines, f"answer: {lark_json(answer)}"])

    def _call_rules(self, rule: str, name: str, tools: ToolSet) -> list[str]:
        heads = [f'{head}{name}", "parameters": ' for head in _HEADS]
        return json_call_rules(rule, heads, tools.enforced.get(name))

    def _call_layout(self) -> CallLayout:
        """The template can show only one call in a turn."""
        return CallLayout("call")


def _whole_call(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(schema)
    style = {k: v for k, v in arguments.pop("x-guidance").items() if k not in ONE_LINE}
    return {
        "x-guidance": style | JSON_STYLE,
        **{key: arguments.pop(key) for key in ("$defs", "definitions") if key in arguments},
        "type": "object",
        "properties": {"name": {"const": name}, "parameters": arguments},
        "required": ["name", "parameters"],
        "additionalProperties": False,
    }
