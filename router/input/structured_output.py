"""Writes a request's structured output as a grammar for llguidance."""

import json
from typing import Any

from llguidance import LLMatcher, grammar_from

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.core.errors import InvalidRequest
from paceline.router.core.json_input import parse_object
from paceline.router.formats.call_syntax import JSON_STYLE, lark_literal
from paceline.router.formats.schemas.enforceable import enforceable

MAX_GRAMMAR_CHARACTERS = 1 << 17


def grammar_source(raw: GenerateRequest) -> str:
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
    return str(text) if kind == "grammar" else grammar_from(kind, text)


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
