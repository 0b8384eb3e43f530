"""The blocks of a message, and the tools that some of them define."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from typing import Annotated, Any, Literal

from pydantic import BaseModel

from paceline.router.api.openai.bodies import Items, Part
from paceline.router.api.turns.open_fields import Open, by_type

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
    """Of the client's tool, or of one that another server ran."""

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
    source: Source = Source()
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
