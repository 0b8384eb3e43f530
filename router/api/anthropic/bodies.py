"""The shape of a request to /v1/messages. A null is the same as an absent field."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from typing import Any, Literal

from pydantic import Field

from paceline.router.api.anthropic.blocks import Content, Tool
from paceline.router.api.openai.bodies import Items
from paceline.router.api.turns.body import TurnBody
from paceline.router.api.turns.open_fields import Open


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
    output_config: OutputConfig = OutputConfig()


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
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: ContextManagement = ContextManagement()
    resumption: dict[str, Any] = {}
