"""The shape of a request to /v1/responses. A null is the same as an absent field."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from paceline.router.frontend.apis.shared.bodies import Items
from paceline.router.frontend.apis.shared.turn_bodies import Open, Other, TurnBody, by_type
from paceline.router.frontend.input.sampling import MAX_LOGPROBS

_TEXT_TYPES = "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"


class InputFormat(Open):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class Tool(Open):
    """A tool on offer, or a reference to one by its name."""

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat = Field(default_factory=InputFormat)  # a custom tool's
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
    format: TextFormat = Field(default_factory=TextFormat)
    verbosity: str = ""  # the reply repeats it


class Effort(Open):
    effort: str = ""


class TextPart(Open):
    text: str = ""
    refusal: str = ""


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
    reference: Tool = Field(default_factory=Tool)


class ToolUpdate(Open):
    replace: Items[ToolEntry] | None = None
    add: Items[ToolEntry] = []
    remove: Items[Tool] = []


class ConfigurationUpdate(Open):
    reasoning: Effort = Field(default_factory=Effort)
    text: TextOptions | None = None
    tools: ToolUpdate = Field(default_factory=ToolUpdate)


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


class ChosenTool(Open):
    type: str
    name: str = ""
    namespace: str = ""
    # Of `allowed_tools`.
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool] = []


class ReasoningOptions(Effort):
    refused = frozenset({"experimental"})

    mode: Literal["standard"] = "standard"
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    # The reasoning always comes whole, and is never summarised.
    summary: str = ""
    generate_summary: str = ""


class ResponsesBody(TurnBody):
    refused = TurnBody.refused | {"context_management", "moderation"}

    input: str | Items[Item] = []
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: Items[Tool] = []
    tool_choice: str | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    metadata: dict[str, Any] = {}
    include: Items[str] = []
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    truncation: Literal["disabled", "auto"] = "disabled"
    # Only their defaults are served.
    previous_response_id: str = ""
    conversation: Any = None
    background: bool = False
    multi_agent: dict[str, Any] = {}

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Message(role="user", content=self.input)]
        return self.input

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
