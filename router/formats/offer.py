"""The tools that a chat offers, and how the model writes calls to them."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from paceline.proto.control_pb2 import Model
from paceline.proto.inference_pb2 import Chat
from paceline.router.core.errors import InvalidRequest, check_count
from paceline.router.core.json_input import parse_object

MAX_TOOLS = 256
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ONLY_A_SHELL = {"type", "properties", "required", "title", "description"}
_CHOICES = ("auto", "none", "required")


class CallFormat(Enum):
    LIST = auto()  # Granite: one marker, then [{"name": ..., "arguments": ...}, ...]
    JSON = auto()  # Qwen 2.5 and 3: each such object between two markers
    XML = auto()  # Qwen3-Coder and 3.5: <function=NAME><parameter=KEY>... between two markers


def call_format(model: Model, template: str) -> CallFormat | None:
    if not model.HasField("tool_call") or "tools" not in template:
        return None
    if not model.tool_call.HasField("close"):
        return CallFormat.LIST
    return CallFormat.XML if "<function=" in template else CallFormat.JSON


@dataclass(frozen=True)
class Offer:
    format: CallFormat
    described: list[dict[str, Any]]  # for the template
    callable: dict[str, dict[str, Any]]  # each name's schema
    required: bool
    single: bool


def read_offer(chat: Chat, known_format: CallFormat | None) -> Offer | None:
    check_count("tools", chat.tools, MAX_TOOLS)
    choice = chat.tool_choice or "auto"
    if choice not in _CHOICES:
        raise InvalidRequest(f"tool_choice must be one of {', '.join(_CHOICES)}", "tool_choice")
    required = choice == "required" or bool(chat.tool_name)
    if required and (choice == "none" or not chat.tools):
        raise InvalidRequest("tool_choice requires a call, but offers no tools", "tool_choice")
    if choice == "none" or not chat.tools:
        return None
    if known_format is None:
        raise InvalidRequest("tools need a model whose template and tokens support them", "tools")
    described, schemas = [], {}
    for tool in chat.tools:
        if not _NAME.fullmatch(tool.name) or tool.name in schemas:
            raise InvalidRequest(
                f"tools: the name {tool.name!r:.40} is repeated, or is not 1 to 128 letters, "
                "digits and _.:/-",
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
        schemas[tool.name] = {"x-guidance": {**_ONE_LINE, "lenient": not tool.strict}, **schema}
    if chat.tool_name:
        if chat.tool_name not in schemas:
            raise InvalidRequest("tool_choice names a tool that is not in tools", "tool_choice")
        schemas = {chat.tool_name: schemas[chat.tool_name]}
    serial = chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls
    return Offer(known_format, described, schemas, required, serial or bool(chat.tool_name))


def parameters_of(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each parameter's schema, with a reference to one of the tool's definitions followed."""
    properties, parameters = schema.get("properties"), {}
    for key, own in properties.items() if isinstance(properties, dict) else ():
        own = own if isinstance(own, dict) else {}
        *section, name = str(own.get("$ref")).split("/")
        definitions = schema.get(section[1]) if len(section) == 2 else None
        target = definitions.get(name) if isinstance(definitions, dict) else None
        parameters[key] = target if isinstance(target, dict) else own
    return parameters


def is_text(parameter: dict[str, Any]) -> bool:
    """In XML a string goes bare, and any other value as JSON."""
    values = parameter.get("enum")
    all_text = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return parameter.get("type") == "string" or all_text
