"""A chat's body, as OpenAI shapes it and vLLM extends it. Every API recasts its chats as this.

A null is the same as an absent field. A field that is not declared here is refused by name, unless
it is empty, known to be inert, or at the value that means what Paceline does anyway. Ranges are the
validator's job.
"""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from paceline.router.errors import InvalidRequest, check_count
from paceline.router.frontend.formats.tool_set import MAX_TOOLS
from paceline.router.frontend.input.chat_prompt import check_message_count
from paceline.router.frontend.input.sampling import MAX_BIASES, MAX_LOGPROBS
from paceline.router.frontend.parsing import parse_object

# fmt: off
_INERT = {
    "user", "metadata", "store", "service_tier", "safety_identifier",
    "prompt_cache_retention", "prompt_cache_options", "prediction", "request_id",
    "spaces_between_special_tokens", "cache_prompt", "keep_alive", "verbosity", "annotations",
    "refusal", "parsed", "cache_control", "provider_specific_fields", "id", "status",
    "vllm_xargs",
}
# fmt: on
_NEUTRAL = {
    **dict.fromkeys(["best_of", "length_penalty", "typical_p"], 1),
    **dict.fromkeys(["top_a", "mirostat"], 0),
    **dict.fromkeys(["use_beam_search", "echo", "prefix", "add_special_tokens"], False),
    **dict.fromkeys(["return_tokens_as_token_ids", "disable_additional_properties"], False),
    "do_sample": True,
    "modalities": ["text"],
}
_MOST_ENTRIES = {
    "tools": MAX_TOOLS,
    "logit_bias": MAX_BIASES,
    **dict.fromkeys(["content", "thinking_blocks", "tool_calls", "documents"], 4096),
}
_MOST_FIELDS = 256
# A refusal points to the field that does the job here, if the body has that one.
_INSTEAD = {
    "guided_json": "structured_outputs.json",
    "guided_regex": "structured_outputs.regex",
    "guided_choice": "structured_outputs.choice",
    "guided_grammar": "structured_outputs.grammar",
    "ebnf": "structured_outputs.grammar",
    "format": "response_format",
    "functions": "tools",
    "function_call": "tool_choice",
    "tool_name": "tool_choice",
    "enable_thinking": "chat_template_kwargs.enable_thinking",
    "template_kwargs": "chat_template_kwargs",
    "keep_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "best_of": "n",
    "text": "prompt",
    "token_ids": "prompt",
}
_LEAST_LIKENESS = 0.85


T = TypeVar("T")
# Or each of a million wrong items would get an error of its own.
Items = Annotated[list[T], Field(fail_fast=True)]


class Part(BaseModel):
    """Ignores the fields that it does not declare, which are only notes such as `cache_control`."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        check_count("an object", raw, _MOST_FIELDS)
        if isinstance(raw.get("messages"), list | dict):
            check_message_count(raw["messages"])
        for name, most in _MOST_ENTRIES.items():
            if isinstance(raw.get(name), list | dict):
                check_count(name, raw[name], most)
        return {name: value for name, value in raw.items() if value is not None}


class Strict(Part):
    """Refuses by name the fields that it does not declare."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_others(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value not in ("", [], {}) and name not in _INERT and value != _NEUTRAL.get(name):
                raise _unsupported(name, type(self).model_fields)
        return self

    @classmethod
    def read(cls, body: bytes) -> Self:
        return cls.from_fields(parse_object("the body", body))

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            # Of a union's complaints, the deepest is about the member that was meant.
            cause = max(error.errors(), key=lambda each: len(each["loc"]))
            path = [str(step) for step in cause["loc"] if str(step).replace("_", "").isalnum()]
            field = ".".join(step for step in path if step not in ("str", "int", "Tool"))[:200]
            raise InvalidRequest(f"{field} is not valid: {cause['msg']}", field) from None


class Function(Part):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Part):
    """A tool on offer, or one chosen by name."""

    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Part):
    """Whatever a model wrote, and a client made of it, must be able to come back."""

    name: str = ""
    arguments: Any = ""


class Call(Part):
    id: str = ""
    function: CalledFunction = Field(default_factory=CalledFunction)


class ContentPart(Part):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: str = ""


class Message(Strict):
    role: str
    content: str | Items[ContentPart] = ""
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    thinking_blocks: Items[ContentPart] = []  # LiteLLM's copy of the reasoning
    reasoning_details: Any = None  # OpenRouter's, which is ignored
    tool_calls: Items[Call] = []
    tool_call_id: str = ""


class SchemaFormat(Part):
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema", "structural_tag"] = "text"
    structures: Any = None  # with `triggers`, a structural tag
    triggers: Any = None
    json_schema: SchemaFormat | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's


class StructuredOutputs(Strict):
    definition: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class UsageOptions(Part):
    """OpenRouter asks for usage this way."""

    include: bool = False


class Named(Strict):
    model: str = ""


class Sampling(Named):
    """The sampling fields that every HTTP API takes under these names."""

    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalize_since_tool_call: bool | None = None
    stop: str | Items[str] = []
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    thinking_token_budget: int | None = None
    max_drafts: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    bad_words: Items[str] | None = None
    clamp_max_tokens: bool | None = None
    allowed_token_ids: Items[int] | None = None
    truncate_prompt_tokens: int | None = None
    require_tool_call: bool | None = None
    grammar_from_first_token: bool | None = None
    ignore_generation_config: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    # As gRPC has them. llama.cpp's and SGLang's clients send them here too.
    json_schema: dict[str, Any] | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    stream: bool = False
    return_token_ids: bool = False


class Sampled(Sampling):
    """The fields that chats and completions share.

    Those that GenerateRequest has are copied there.
    """

    max_tokens: int | None = None
    n: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: str | None = None
    return_routed_experts: bool | None = None
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    usage: UsageOptions = Field(default_factory=UsageOptions)

    def prompt_copies(self, choices: int) -> int:
        """Counts how often a reply with so many choices repeats its prompt."""
        return 1 if self.prompt_logprobs is not None or self.return_token_ids else 0


class Templating(Named):
    """The fields that steer the chat template."""

    chat_template_kwargs: dict[str, Any] = {}
    template_date: str = ""  # as a reply gives it
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: Items[dict[str, Any]] = []


class Reasoning(Strict):
    """OpenRouter asks for reasoning this way."""

    effort: str = ""
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool = False
    summary: str = ""  # the reasoning always comes whole


class Thinking(Strict):
    """Anthropic asks for reasoning this way, and so do DeepSeek's and GLM's chats."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: int | None = None
    clear_thinking: bool | None = None


class Conversation(Templating):
    """The fields that make a chat's prompt."""

    messages: Items[Message] = []
    tools: Items[Tool] = []
    tool_choice: str | Tool = ""
    parallel_tool_calls: bool | None = None
    reasoning_effort: str = ""
    reasoning: Reasoning = Field(default_factory=Reasoning)
    thinking: Thinking | None = None


class ChatBody(Sampled, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    include_reasoning: bool = True

    def take_thinking_budget(self) -> None:
        """Gateways send one whatever the model, so only a model that can think is held to it."""
        if self.thinking_token_budget is None:
            own = self.thinking.budget_tokens if self.thinking else None
            self.thinking_token_budget = self.reasoning.max_tokens if own is None else own


def _unsupported(name: str, known: Collection[str]) -> InvalidRequest:
    """Refuses a field by name, and points to the one that does its job."""
    name = name[:80]
    message = f"{name} is not supported"
    if (instead := _INSTEAD.get(name, "")).partition(".")[0] in known:
        message += f"; use {instead}"
    elif alike := get_close_matches(name, known, 1, _LEAST_LIKENESS):
        message += f"; did you mean {alike[0]}?"
    return InvalidRequest(message, name)
