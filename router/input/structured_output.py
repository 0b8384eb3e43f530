"""Writes a request's structured output as a grammar for llguidance."""

import json
from typing import Any

from llguidance import LLMatcher, StructTag, grammar_from
from pydantic import BaseModel, Field, ValidationError

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.core.errors import InvalidRequest
from paceline.router.core.json_input import parse_object
from paceline.router.formats.call_syntax import JSON_STYLE, lark_literal
from paceline.router.formats.schemas.enforceable import enforceable
from paceline.router.formats.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 17


class _Structure(BaseModel):
    begin: str
    definition: dict[str, Any] = Field(alias="schema")
    end: str


class _StructuralTag(BaseModel):
    structures: list[_Structure] = Field(min_length=1)
    triggers: list[str]


def grammar_source(raw: GenerateRequest, tokenizer: Tokenizer) -> str:
    """The request's structured output in llguidance's format, or nothing.

    A `grammar` is left as it is: converting GBNF can take long, so its trial does that.
    """
    kind = raw.WhichOneof("structured_output")
    if kind is None or (kind == "json_object" and not raw.json_object):
        return ""
    if kind == "json_object" or kind == "json_schema":
        return LLMatcher.grammar_from_json_schema(json.dumps(answer_schema(raw)))
    if kind == "choice":
        values = list(raw.choice.values)
        _check_length(kind, json.dumps(values, ensure_ascii=False) if values else "")
        # As one terminal, they are one rule to the parser, however many they are.
        return grammar_from("lark", f"start: ANY\nANY: {' | '.join(map(lark_literal, values))}")
    _check_length(kind, text := getattr(raw, kind))
    if kind == "structural_tag":
        return grammar_from("lark", _tagged_text(text, tokenizer))
    return str(text) if kind == "grammar" else grammar_from(kind, text)


def _tagged_text(text: str, tokenizer: Tokenizer) -> str:
    name, tags = "structural_tag", []
    try:
        given = _StructuralTag.model_validate(parse_object(name, text))
    except ValidationError:
        shape = "triggers, and structures that each have begin, schema and end"
        raise InvalidRequest(f"{name} must have {shape}; its format is not read", name) from None
    for each in given.structures:
        if not (trigger := next(filter(each.begin.startswith, given.triggers), "")):
            raise InvalidRequest(f"{name} has a begin that starts with none of its triggers", name)
        schema = enforceable(each.definition, strict=True, name=name, style=JSON_STYLE)
        tags.append(StructTag(trigger=trigger, begin=each.begin, grammar=schema, end=each.end))
    are_tokens = any(tokenizer.added_id(tag.trigger) is not None for tag in tags)
    return StructTag.to_grammar(tags, assume_special=are_tokens)


def answer_schema(raw: GenerateRequest) -> dict[str, Any]:
    """What llguidance is given for the request's `json_schema` or `json_object`."""
    _check_length(
        "json_schema", text := '{"type": "object"}' if raw.json_object else raw.json_schema
    )
    strict = raw.strict_schema or not raw.HasField("strict_schema")
    schema = parse_object("json_schema", text)
    return enforceable(schema, strict=strict, name="json_schema", style=JSON_STYLE)


def _check_length(name: str, text: str) -> None:
    if not 0 < len(text) <= MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"{name} must have 1 to {MAX_GRAMMAR_CHARACTERS} characters")
