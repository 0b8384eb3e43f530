"""Fits a conversation to a chat template that cannot show all of it.

Templates refuse, or silently drop, some roles and orders of roles. A client cannot take back what
its history holds, so each template is tried once on samples, and messages are recast to suit it.
A conversation that the template can show is left as it is.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from paceline.router.core.errors import InvalidRequest
from paceline.router.formats.chat_format import ChatFormat
from paceline.router.formats.history import Message
from paceline.router.formats.template import ChatTemplate

_TOOL = {"name": "sample", "description": "A sample.", "parameters": {"properties": {}}}


class TemplateHabits:
    """What one template can show, and how to recast the rest."""

    def __init__(self, template: ChatTemplate, chat_format: ChatFormat) -> None:
        self._template, self._format = template, chat_format
        self._system = self._shows("system", "user")
        self._later_system = self._shows("user", "assistant", "system", "user")
        self._calls = self._shows("user", 1, "tool")
        self._several_calls = self._shows("user", 2, "tool", "tool")
        self._stray_results = self._shows("user", "assistant", "tool")
        self._results = self._calls or self._stray_results
        self._repeats = self._shows("user", "user", "assistant", "assistant", "user")
        self._blanks = self._shows("user", "assistant", "user", blank=True)
        # These two by whether tools are on offer, which some templates put in the first turn.
        first: Sequence[str | int] = (1, "tool") if self._calls else ("assistant",)
        self._assistant_first = [self._shows(*first, "user", tools=on) for on in (False, True)]
        self._no_user = [
            self._shows("system", tools=on) and self._shows(*first, tools=on)
            for on in (False, True)
        ]

    def render(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        return self._render(self._recast(messages, arguments["tools"] is not None), arguments)

    def _render(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        suited = self._format.template_messages(messages, arguments["tools"] or [])
        return self._template.render(suited, arguments)

    def _recast(self, messages: list[Message], tools: bool) -> list[Message]:
        if not self._stray_results:
            messages = list(_without_stray_results(messages))
        messages = [part for each in self._with_one_system(messages) for part in self._parts(each)]
        start = int(messages[0]["role"] == "system")
        roles = [message["role"] for message in messages[start:]]
        starts_well = self._assistant_first if "user" in roles else self._no_user
        if roles[:1] != ["user"] and not starts_well[tools]:
            messages.insert(start, {"role": "user", "content": ""})
        if not self._repeats:
            messages = _alternating(messages)
        if not self._blanks:
            messages = [each | {"content": each["content"] or " "} for each in messages]
        return messages

    def _with_one_system(self, messages: list[Message]) -> list[Message]:
        """Later ones stay in place as the user's, so that earlier turns stay cached."""
        if self._system and self._later_system:
            return messages
        count = next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))
        count *= self._system
        later = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[count:]]
        return [*_alternating(messages[:count]), *later]

    def _parts(self, message: Message) -> Iterator[Message]:
        calls = message.get("tool_calls", [])
        if message["role"] == "tool" and not self._results:
            yield _as_users(message)
        elif calls and not self._calls:
            text = self._format.calls_as_text([call["function"] for call in calls])
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            yield kept | {"content": message["content"] + text}
        elif len(calls) > 1 and not self._several_calls:
            yield message | {"tool_calls": calls[:1]}
            for call in calls[1:]:
                yield {"role": message["role"], "content": "", "tool_calls": [call]}
        else:
            yield message

    def _shows(self, *turns: str | int, tools: bool = False, blank: bool = False) -> bool:
        """A turn is a role, or the number of calls that the assistant makes."""
        messages, marks = [], []
        for index, turn in enumerate(turns):
            if isinstance(turn, str):
                marks.append(mark := "" if blank else f"sample{index}")
                messages.append({"role": turn, "content": mark, "tool_call_id": "call_0"})
            else:
                marks += (names := [f"called{number}" for number in range(turn)])
                calls: Any = [
                    {"id": "call_0", "type": "function", "function": {"name": n, "arguments": {}}}
                    for n in names
                ]
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        offered = [{"type": "function", "function": _TOOL}] if tools else None
        try:
            text = self._render(messages, {"tools": offered})
        except InvalidRequest:
            return False
        return all(mark in text for mark in marks)


def _as_users(result: Message) -> Message:
    return {"role": "user", "content": result["content"]}


def _without_stray_results(messages: list[Message]) -> Iterator[Message]:
    """Those that follow no call become the user's."""
    called = False
    for message in messages:
        if message["role"] != "tool":
            called = "tool_calls" in message
        yield _as_users(message) if message["role"] == "tool" and not called else message


def _alternating(messages: list[Message]) -> list[Message]:
    """With neighbours of one role joined, unless calls or their results would be lost."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in run)))}
        for run in runs
    ]
