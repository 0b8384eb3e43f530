"""The shape of a request to /v1/messages. Nulls and unknown fields are treated as in a chat."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from typing import Any, Literal

from pydantic import Field

from paceline.router.api.openai.bodies import Items, Part, Strict
from paceline.router.api.turns.body import TurnBody


class Block(Part):
    """Text, thinking, a call or a call's result. Each uses a few of these fields."""

    type: str = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str = ""
    content: str | Items["Block"] | dict[str, Any] = ""  # an object is a server tool's result


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block] = ""


class Tool(Part):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(Part):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: str = ""
    format: OutputFormat | None = None


class ContextEdit(Part):
    type: str
    keep: Any = None


class ContextManagement(Part):
    edits: Items[ContextEdit] = []


class MessagesBody(TurnBody):
    messages: Items[Message]
    system: str | Items[Block] = ""
    max_tokens: int | None = None
    stop_sequences: Items[str] = []
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: ContextManagement = ContextManagement()
    # These cannot change a reply.
    speed: Any = None
    inference_geo: Any = None
    diagnostics: Any = None
    user_profile_id: Any = None
    workspace_id: Any = None
