"""Responses' kinds of tools as plain functions, which are all that a model knows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paceline.router.api.openai import bodies as chat
from paceline.router.api.responses.bodies import ChosenTool, ResponsesBody
from paceline.router.api.responses.items import (
    AdditionalTools,
    ConfigurationUpdate,
    FoundTools,
    Tool,
    ToolUpdate,
)
from paceline.router.api.turns.open_fields import ignored
from paceline.router.core.errors import InvalidRequest, check_count
from paceline.router.formats.tool_set import MAX_TOOLS

_CALLABLE = "function", "custom", "tool_search"
_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Callee(NamedTuple):
    """A function, as the client knows it."""

    name: str
    namespace: str = ""
    kind: str = "function"  # its tool's type


class Member(NamedTuple):
    tool: Tool
    namespace: str = ""

    @property
    def name(self) -> str:
        """As the model knows it."""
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
