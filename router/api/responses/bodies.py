"""The shape of a request to /v1/responses. Nulls and unknown fields are treated as in a chat."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from typing import Any, Literal

from pydantic import ConfigDict, Field

from paceline.router.api.openai.bodies import Items, Part, Strict
from paceline.router.api.turns.body import TurnBody


class Content(Part):
    type: str = "input_text"
    text: str = ""
    refusal: str = ""


class Item(Part):
    """A message, reasoning, a call or a call's output. Each uses a few of these fields."""

    type: str = "message"
    role: str = ""
    content: str | Items[Content] = ""
    summary: Items[Content] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: str = ""
    output: str | Items[Content] = ""


class InputFormat(Part):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class Tool(Part):
    model_config = ConfigDict(extra="allow")  # the reply repeats its tools

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat = InputFormat()  # a custom tool's
    tools: Items["Tool"] = []  # a namespace's


class ChosenTool(Part):
    type: str
    name: str = ""
    namespace: str = ""


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Strict):
    format: TextFormat = TextFormat()


class ReasoningOptions(Strict):
    effort: str = ""
    mode: Literal["standard"] = "standard"
    context: Literal["auto"] = "auto"
    # The reasoning always comes whole, and is never summarised.
    summary: str = ""
    generate_summary: str = ""


class ResponsesBody(TurnBody):
    input: str | Items[Item] = []
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: Items[Tool] = []
    tool_choice: str | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, Any] = {}
    include: Items[str] = []
    # Only their defaults are served.
    previous_response_id: str = ""
    conversation: Any = None
    background: bool = False
    top_logprobs: int = 0
    truncation: Literal["disabled"] = "disabled"
    # These cannot change a reply. The last limits hosted tools alone.
    client_metadata: Any = None
    stream_options: Any = None
    max_tool_calls: int | None = None
