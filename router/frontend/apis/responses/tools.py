"""Offers Responses' kinds of tools as plain functions, which are all that a model knows.

A custom tool takes free text. The model writes it as a function's one argument, `input`.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paceline.router.errors import InvalidRequest, check_count
from paceline.router.frontend.apis.responses.bodies import (
    AdditionalTools,
    ChosenTool,
    ConfigurationUpdate,
    FoundTools,
    ResponsesBody,
    Tool,
    ToolUpdate,
)
from paceline.router.frontend.apis.shared import bodies as chat
from paceline.router.frontend.apis.shared.turn_bodies import ignored
from paceline.router.frontend.apis.shared.turns import arguments_of
from paceline.router.frontend.formats.chat_format import Call
from paceline.router.frontend.formats.tool_set import MAX_TOOLS

_CALLABLE = "function", "custom", "tool_search"
_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MOST_OPENING_CHARACTERS = 64
# As much of a JSON string as can be decoded. Half of a surrogate pair waits for the other.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)


class Callee(NamedTuple):
    """A function, as the client knows it."""

    name: str
    namespace: str = ""
    kind: str = "function"  # its tool's type


class Member(NamedTuple):
    """A tool, with the namespace that holds it."""

    tool: Tool
    namespace: str = ""

    @property
    def name(self) -> str:
        """The model knows it by this name."""
        own = self.tool.type if self.tool.type == "tool_search" else self.tool.name
        return full_name(self.namespace, own)


class Toolbox:
    """The request's tools, as its items have changed them. Deferred ones are offered at once."""

    def __init__(self, body: ResponsesBody) -> None:
        self.declared = [tool for tool in body.tools if not _is_left_out(tool)]
        self._choice = body.tool_choice
        self._members: dict[str, Member] = {}
        self._withdrawn: set[str] = set()
        for member in members(self.declared):
            if member.name in self._members:
                message = f"tools has a name, {member.name[:40]!r}, that is repeated"
                raise InvalidRequest(message, "tools")
            self._add([member])
        for item in body.items:
            if isinstance(item, AdditionalTools):
                self._add(members(item.tools))
            elif isinstance(item, FoundTools):  # a search's result must not block later turns
                self._add(each for each in members(item.tools) if each.tool.type in _CALLABLE)
            elif isinstance(item, ConfigurationUpdate):
                self._update(item.tools)

    def functions(self) -> list[chat.Tool]:
        names = self._members.keys() - self._withdrawn
        if isinstance(self._choice, ChosenTool) and self._choice.type == "allowed_tools":
            names &= self._named(self._choice.tools)
        offered = (each for name, each in self._members.items() if name in names)
        return [chat.Tool(function=_function(each)) for each in offered]

    def choice(self) -> str | chat.Tool:
        if isinstance(choice := self._choice, str):
            return choice
        if choice.type == "allowed_tools":
            return choice.mode
        if choice.type not in _CALLABLE:
            message = f"tool_choice of type {choice.type!r:.40} is not supported; name a function"
            raise InvalidRequest(message, "tool_choice")
        name = Member(Tool(type=choice.type, name=choice.name), choice.namespace).name
        return chat.Tool(function=chat.Function(name=name))

    def callee(self, function: str) -> Callee:
        """A model may call a tool that was never offered."""
        if (member := self._members.get(function)) is None:
            return Callee(function)
        return Callee(member.tool.name, member.namespace, member.tool.type)

    def _add(self, added: Iterable[Member]) -> None:
        for member in added:
            _check(member)
            self._members[member.name] = member
            self._withdrawn.discard(member.name)
        check_count("tools", self._members, MAX_TOOLS)

    def _update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._withdrawn = set(self._members)
        entries = [*(update.replace or ()), *update.add]
        self._add(members([each.definition for each in entries if each.definition]))
        self._withdrawn -= self._named([each.reference for each in entries])
        self._withdrawn |= self._named(update.remove)

    def _named(self, references: Sequence[Tool]) -> set[str]:
        """A reference to a namespace stands for all its members."""
        spaces = {each.name for each in references if each.type == "namespace"}
        names = {Member(each, each.namespace).name for each in references}
        return names | {name for name, each in self._members.items() if each.namespace in spaces}


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def members(tools: Sequence[Tool]) -> Iterator[Member]:
    for tool in tools:
        if tool.type == "namespace":
            yield from (Member(each, tool.name) for each in tool.tools)
        elif not _is_left_out(tool):
            yield Member(tool)


def _is_left_out(tool: Tool) -> bool:
    """Codex always offers web search, so a refusal would lock it out.

    A search for tools on the server would find nothing that the model has not been shown.
    """
    if tool.type.startswith("web_search"):
        ignored.note("tool of type", tool.type)
        return True
    return tool.type == "tool_search" and tool.execution != "client"


def _check(member: Member) -> None:
    if (kind := member.tool.type) not in _CALLABLE:
        message = f"tools of type {kind!r:.40} are not supported; offer a function"
        raise InvalidRequest(message, "tools")
    if not (member.tool.name or kind == "tool_search"):
        message = "tools has one with no name; in this API, name and parameters are beside type"
        raise InvalidRequest(message, "tools")


def _function(member: Member) -> chat.Function:
    tool = member.tool
    description, parameters = tool.description, tool.parameters
    if tool.type == "custom":
        parameters = _ONE_STRING
        if (shape := tool.format).type == "grammar":
            description += f"\n\nThe input follows this {shape.syntax} grammar:\n{shape.definition}"
    return chat.Function(
        name=member.name, description=description, parameters=parameters, strict=tool.strict
    )


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(call: Call) -> str:
    """If the model wrote no such string, the tool gets what it did write, and can complain."""
    text = (arguments_of(call) or {}).get("input")
    return text if isinstance(text, str) else call.text


class CustomInput:
    """Decodes a custom tool's `input` while it is being written, if it is the first argument."""

    def __init__(self) -> None:
        self.length = 0  # of what it has given
        self._held = ""
        self._begun = False

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._begun:
            if not (opening := _OPENING.match(self._held, 0, _MOST_OPENING_CHARACTERS)):
                return ""
            self._begun, self._held = True, self._held[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        text: str = json.loads(f'"{whole.group()}"', strict=False)
        self.length += len(text)
        return text
