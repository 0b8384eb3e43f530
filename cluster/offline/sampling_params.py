"""How a script asks for its tokens, under vLLM's names and defaults."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from enum import Enum
from operator import attrgetter
from typing import Any, Self

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.frontend.apis.shared.bodies import ChatBody
from paceline.router.frontend.apis.shared.translation import chat_request
from paceline.router.frontend.parsing import parse_object, set_field

_TEXTS = "stop", "bad_words"
_UNSET_BY_MINUS_ONE = "top_k", "seed", "thinking_token_budget"
# Keywords of a schema whose values are not schemas, and those that hold schemas by name.
_LITERALS = "const", "enum", "default", "examples"
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Gives the answer a shape. Exactly one of the first six fields is set."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False
    """An object that lists its properties gets no others, unless its schema says so."""


class RequestOutputKind(Enum):
    """`LLM` gives only final outputs whichever is named, in vLLM too."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams:
    """Says how a reply is sampled. Its ranges are checked when it is used."""

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: str | Sequence[str] | None = None
    truncate_prompt_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # only slow tokenizers heed it, in vLLM too
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    max_drafts: int | None = None
    logprobs_mode: str | None = None
    return_routed_experts: bool = False
    # These spare vLLM some work, and change no result.
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    flat_logprobs: bool = False
    skip_clone: bool = False

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """None means the default, but for `max_tokens`, where it means no limit."""
        meant = [name for name in values if values[name] is not None or name == "max_tokens"]
        return cls(**{name: values[name] for name in meant})

    def clone(self) -> Self:
        return deepcopy(self)


_COPIED = [
    each.name
    for each in fields(SamplingParams)
    if each.name in GenerateRequest.DESCRIPTOR.fields_by_name
]
_copied_values = attrgetter(*_COPIED)


def request_of(params: SamplingParams, context: int) -> GenerateRequest:
    """Makes a request with everything but the prompt."""
    if not isinstance(params, SamplingParams):
        raise TypeError(f"expected paceline.SamplingParams, not {type(params).__name__}")
    values = dict(zip(_COPIED, _copied_values(params), strict=True))
    values["max_tokens"] = context if params.max_tokens is None else min(params.max_tokens, context)
    values |= {name: [values[name]] for name in _TEXTS if isinstance(values[name], str)}
    values |= {name: None for name in _UNSET_BY_MINUS_ONE if values[name] == -1}
    if params.structured_outputs is not None:
        values |= _shape(params.structured_outputs)
    values["keep_special_tokens"] = not params.skip_special_tokens
    try:
        return GenerateRequest(**values, ignore_generation_config=True)
    except (ValueError, TypeError, OverflowError):
        for name, value in values.items():  # This is slower, and names the field at fault.
            set_field(GenerateRequest(), name, value)
        raise


def _shape(asked: StructuredOutputsParams) -> dict[str, Any]:
    """Reads the parameters as the HTTP API reads `structured_outputs`."""
    if not isinstance(asked, StructuredOutputsParams):
        raise TypeError("structured_outputs must be a paceline.StructuredOutputsParams")
    given = vars(asked).copy()
    if given.pop("disable_additional_properties") and (schema := asked.json):
        read = parse_object("json", schema) if isinstance(schema, str) else dict(schema)
        given["json"] = _closed(read)
    shaped = chat_request(ChatBody.from_fields({"structured_outputs": given}))
    if (kind := shaped.WhichOneof("structured_output")) is None:
        kinds = "json, regex, choice, grammar, json_object, structural_tag"
        raise ValueError(f"structured_outputs needs one of {kinds}")
    return {kind: getattr(shaped, kind)}


def _closed(schema: Any) -> Any:
    """Returns the schema with no object open to properties that it does not list."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            closed[keyword] = {name: _closed(each) for name, each in value.items()}
        elif keyword not in _LITERALS:
            closed[keyword] = _closed(value)
    if "properties" in schema or "patternProperties" in schema:
        closed.setdefault("additionalProperties", False)
    return closed
