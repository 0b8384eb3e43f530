"""The shape of a request to /v1/responses. A null is the same as an absent field."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from typing import Any, Literal

from pydantic import Field

from paceline.router.api.openai.bodies import Items
from paceline.router.api.responses.items import Effort, Item, Message, TextOptions, Tool
from paceline.router.api.turns.body import TurnBody
from paceline.router.api.turns.open_fields import Open
from paceline.router.input.sampling import MAX_LOGPROBS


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
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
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
