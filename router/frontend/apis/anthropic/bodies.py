"""The shape of a request to /v1/messages. A null is the same as an absent field."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from paceline.router.frontend.apis.shared.bodies import Items, Part
from paceline.router.frontend.apis.shared.turn_bodies import Open, TurnBody, by_type

_CLASSES: dict[str, type[BaseModel]] = {}  # filled below, since blocks hold blocks
Block = Annotated[BaseModel, by_type(_CLASSES, usual="text")]
Content = str | Items[Block]


class Tool(Open):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False


class TextBlock(Open):
    text: str = ""


class ThinkingBlock(Open):
    thinking: str = ""


class ToolUse(Open):
    """A call to the client's tool, or to one that another server ran."""

    id: str = ""
    name: str = ""
    input: Any = {}


class ToolResult(Open):
    tool_use_id: str = ""
    content: Content | dict[str, Any] = ""


class Source(Part):
    type: str = ""
    data: str = ""
    content: Content = ""


class Document(Open):
    source: Source = Field(default_factory=Source)
    title: str = ""
    context: str = ""

    @property
    def is_text(self) -> bool:
        return self.source.type in ("text", "content")


class SearchResult(Open):
    source: str = ""
    title: str = ""
    content: Content = ""


class ToolReference(Open):
    tool_name: str = ""


class ChangedTool(Open):
    name: str = ""
    definition: Tool | None = None


class ToolChange(Open):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Compaction(Open):
    """A summary that stands for everything before it. One with no content stands for nothing."""

    content: str = ""
    tool_changes: Items[ToolChange] = []


_CLASSES.update(
    text=TextBlock,
    thinking=ThinkingBlock,
    tool_use=ToolUse,
    server_tool_use=ToolUse,
    mcp_tool_use=ToolUse,
    tool_result=ToolResult,
    mcp_tool_result=ToolResult,
    document=Document,
    search_result=SearchResult,
    tool_reference=ToolReference,
    tool_addition=ToolChange,
    tool_removal=ToolChange,
    compaction=Compaction,
)


class ToolChoice(Open):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Open):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(Open):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Open):
    effort: str = ""
    format: OutputFormat | None = None


class Message(Open):
    refused = frozenset({"tool_calls"})  # a chat's

    role: Literal["user", "assistant", "system"]
    content: Content = ""
    # A system message's.
    clear_at: str = "never"
    output_config: OutputConfig = Field(default_factory=OutputConfig)


class ContextEdit(Open):
    type: str
    keep: Any = None


class ContextManagement(Open):
    edits: Items[ContextEdit] = []


class MessagesBody(TurnBody):
    refused = TurnBody.refused | {"mcp_servers", "container", "compaction", "thread"}

    messages: Items[Message]
    system: Content = ""
    max_tokens: int | None = None
    # Claude Code asks for tens of thousands of tokens, however long its prompt.
    clamp_max_tokens: bool | None = True
    stop_sequences: Items[str] = []
    tools: Items[Tool] = []
    tool_choice: ToolChoice = Field(default_factory=lambda: ToolChoice(type="auto"))
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: ContextManagement = Field(default_factory=ContextManagement)
    resumption: dict[str, Any] = {}
