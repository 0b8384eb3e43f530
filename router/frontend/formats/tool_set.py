"""Checks the tools that a chat offers."""

import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Self

from paceline.proto.inference_pb2 import Chat
from paceline.router.errors import InvalidRequest, check_count
from paceline.router.frontend.formats.call_syntax import NAME_PATTERN, ONE_LINE
from paceline.router.frontend.formats.schemas.enforceable import enforceable
from paceline.router.frontend.parsing import parse_object

MAX_TOOLS = 1024
_NAME = re.compile(NAME_PATTERN)
_ONLY_A_SHELL = {"type", "properties", "required", "title", "description"}
_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class ToolSet:
    """A chat's checked tools, and what its `tool_choice` allows."""

    described: list[dict[str, Any]]  # for the template
    callable: dict[str, dict[str, Any]]  # each name's schema
    strict: frozenset[str]
    required: bool
    single: bool  # at most one call
    # For the tools whose arguments a grammar holds to their schema: what llguidance is given.
    enforced: dict[str, dict[str, Any]] = field(default_factory=dict)

    def enforcing(self, names: Container[str]) -> Self:
        """Returns the set with a grammar's schema for each of these tools."""
        enforced = {
            name: enforceable(
                schema, strict=name in self.strict, name=f"tools.{name}.parameters", style=ONE_LINE
            )
            for name, schema in self.callable.items()
            if name in names
        }
        return replace(self, enforced=enforced)


def read_tools(chat: Chat, supported: bool) -> ToolSet | None:
    check_count("tools", chat.tools, MAX_TOOLS)
    choice = chat.tool_choice or "auto"
    if choice not in _CHOICES:
        raise InvalidRequest(f"tool_choice must be one of {', '.join(_CHOICES)}", "tool_choice")
    required = choice == "required" or bool(chat.tool_name)
    if required and (choice == "none" or not chat.tools):
        raise InvalidRequest("tool_choice requires a call, but offers no tools", "tool_choice")
    if choice == "none" or not chat.tools:
        return None
    if not supported:
        raise InvalidRequest(
            "tools need a model whose template and tokens support them, and this one's do not; "
            "leave the tools out, set tool_choice to none, or serve a model that was trained to "
            "call them, such as Granite 3 or Qwen3",
            "tools",
        )
    described, schemas = [], {}
    for tool in chat.tools:
        if not _NAME.fullmatch(tool.name) or tool.name in schemas:
            raise InvalidRequest(
                f"tools has a name, {tool.name[:40]!r}, that is repeated, or is not 1 to 128 "
                "letters, digits and _.:/-",
                "tools",
            )
        function: dict[str, Any] = {"name": tool.name}
        if tool.description:
            function["description"] = tool.description
        if tool.parameters:
            function["parameters"] = parse_object(f"tools.{tool.name}.parameters", tool.parameters)
        described.append({"type": "function", "function": function})
        schema = {"type": "object", **function.get("parameters", {})}
        if not schema.get("properties") and schema.keys() <= _ONLY_A_SHELL:
            schema["additionalProperties"] = False
        schemas[tool.name] = schema
    if chat.tool_name:
        if chat.tool_name not in schemas:
            raise InvalidRequest("tool_choice names a tool that is not in tools", "tool_choice")
        schemas = {chat.tool_name: schemas[chat.tool_name]}
    serial = chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls
    strict = frozenset(tool.name for tool in chat.tools if tool.strict)
    return ToolSet(described, schemas, strict, required, serial or bool(chat.tool_name))
