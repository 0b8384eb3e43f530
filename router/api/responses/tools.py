"""Responses' kinds of tools as plain functions, which are all that a model knows."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paceline.router.api.openai import bodies as chat
from paceline.router.api.responses.bodies import ChosenTool, Tool
from paceline.router.core.errors import InvalidRequest
from paceline.router.formats.call_syntax import json_or

# OpenAI's own servers run these. Codex always offers one, so a refusal would lock it out.
_HOSTED = "web_search", "file_search", "tool_search", "code_interpreter", "image_generation", "mcp"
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
    custom: bool = False


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.offered = [tool for tool in tools if not tool.type.startswith(_HOSTED)]
        self.functions: list[chat.Tool] = []
        self._callees: dict[str, Callee] = {}
        for namespace, tool in _members(self.offered):
            function = _function(full_name(namespace, tool.name), tool)
            self.functions.append(chat.Tool(function=function))
            self._callees[function.name] = Callee(tool.name, namespace, tool.type == "custom")

    def callee(self, function: str) -> Callee:
        """A model may call a tool that was never offered."""
        return self._callees.get(function, Callee(function))


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def chat_choice(choice: str | ChosenTool) -> str | chat.Tool:
    if isinstance(choice, str):
        return choice
    if choice.type not in ("function", "custom"):
        message = f"tool_choice of type {choice.type!r:.40} is not supported; name a function"
        raise InvalidRequest(message, "tool_choice")
    return chat.Tool(function=chat.Function(name=full_name(choice.namespace, choice.name)))


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """If the model wrote no such string, the tool gets what it did write, and can complain."""
    values = json_or(arguments, None)
    text = values.get("input") if isinstance(values, dict) else None
    return text if isinstance(text, str) else arguments


def _members(tools: Sequence[Tool]) -> Iterator[tuple[str, Tool]]:
    for tool in tools:
        if tool.type == "namespace":
            yield from ((tool.name, member) for member in tool.tools)
        else:
            yield "", tool


def _function(name: str, tool: Tool) -> chat.Function:
    if tool.type not in ("function", "custom"):
        message = f"tools of type {tool.type!r:.40} are not supported; offer a function"
        raise InvalidRequest(message, "tools")
    if not tool.name:
        message = "tools has one with no name; in this API, name and parameters are beside type"
        raise InvalidRequest(message, "tools")
    description, parameters = tool.description, tool.parameters
    if tool.type == "custom":
        parameters = _ONE_STRING
        if (shape := tool.format).type == "grammar":
            description += f"\n\nThe input follows this {shape.syntax} grammar:\n{shape.definition}"
    return chat.Function(
        name=name, description=description, parameters=parameters, strict=tool.strict
    )
