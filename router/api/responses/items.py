"""The items of a request's input, and the tools and settings that some of them carry."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from paceline.router.api.openai.bodies import Items
from paceline.router.api.turns.open_fields import Open, Other, by_type


class InputFormat(Open):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class Tool(Open):
    """On offer, or referred to by its name."""

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat = InputFormat()  # a custom tool's
    tools: Items["Tool"] = []  # a namespace's
    namespace: str = ""  # a reference's
    execution: str = "server"  # a tool search's
    # The reply repeats these.
    defer_loading: bool = False
    output_schema: Any = None
    allowed_callers: Any = None


class TextFormat(Open):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    description: str = ""
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Open):
    format: TextFormat = TextFormat()
    verbosity: str = ""  # the reply repeats it


class Effort(Open):
    effort: str = ""


class TextPart(Open):
    text: str = ""
    refusal: str = ""


_TEXT_TYPES = "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"
Part = Annotated[TextPart | Other, by_type(dict.fromkeys(_TEXT_TYPES, TextPart), usual="text")]
Content = str | Items[Part]


class Message(Open):
    refused = frozenset({"tool_calls"})  # a chat's

    role: str = ""  # without one, the item only refers to a stored one
    content: Content = ""


class ReasoningItem(Open):
    content: Content = ""
    summary: Content = ""


class CallItem(Open):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: str = ""


class CallOutput(Open):
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    output: Content | dict[str, Any] = ""


class AdditionalTools(Open):
    role: str = ""
    tools: Items[Tool] = []


class FoundTools(Open):
    call_id: str = ""
    execution: str = ""
    tools: Items[Tool] = []


class ToolEntry(Open):
    definition: Tool | None = None
    reference: Tool = Tool()


class ToolUpdate(Open):
    replace: Items[ToolEntry] | None = None
    add: Items[ToolEntry] = []
    remove: Items[Tool] = []


class ConfigurationUpdate(Open):
    reasoning: Effort = Effort()
    text: TextOptions | None = None
    tools: ToolUpdate = ToolUpdate()


_CLASSES: dict[str, type[BaseModel]] = {
    "message": Message,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "custom_tool_call": CallItem,
    "function_call_output": CallOutput,
    "custom_tool_call_output": CallOutput,
    "additional_tools": AdditionalTools,
    "tool_search_output": FoundTools,
    "configuration_update": ConfigurationUpdate,
}
Item = Annotated[BaseModel, by_type(_CLASSES, usual="message")]
