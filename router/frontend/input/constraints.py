"""Turns what a reply must and must not say into rules for the ranks.

A structured output and the calls of tools become a grammar for llguidance. Bad words become
sequences of tokens.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, StructTag, grammar_from
from pydantic import BaseModel, Field, ValidationError

from paceline.proto.inference_pb2 import GenerateRequest, TokenIds
from paceline.proto.wire_pb2 import SamplingParameters
from paceline.router.errors import InvalidRequest, check_count
from paceline.router.frontend.formats.call_syntax import JSON_STYLE, lark_literal
from paceline.router.frontend.formats.chat_format import ChatFormat
from paceline.router.frontend.formats.schemas.enforceable import enforceable
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.frontend.parsing import parse_object

MAX_GRAMMAR_CHARACTERS = 1 << 17
MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARACTERS = 128


class _Structure(BaseModel):
    begin: str
    definition: dict[str, Any] = Field(alias="schema")
    end: str


class _StructuralTag(BaseModel):
    structures: list[_Structure] = Field(min_length=1)
    triggers: list[str]


def grammar_source(raw: GenerateRequest, tokenizer: Tokenizer) -> str:
    """Returns the request's structured output in llguidance's format, or an empty string.

    A `grammar` is left as it is: converting GBNF can take long, so its trial does that.
    """
    kind = raw.WhichOneof("structured_output")
    if kind is None or (kind == "json_object" and not raw.json_object):
        return ""
    if kind == "json_object" or kind == "json_schema":
        return LLMatcher.grammar_from_json_schema(json.dumps(_answer_schema(raw)))
    if kind == "choice":
        values = list(raw.choice.values)
        _check_length(kind, json.dumps(values, ensure_ascii=False) if values else "")
        # As one terminal, they are one rule to the parser, however many they are.
        return grammar_from("lark", f"start: ANY\nANY: {' | '.join(map(lark_literal, values))}")
    _check_length(kind, text := getattr(raw, kind))
    if kind == "structural_tag":
        return grammar_from("lark", _tagged_text(text, tokenizer))
    return str(text) if kind == "grammar" else grammar_from(kind, text)


def enforce_tools(
    tools: ToolSet,
    raw: GenerateRequest,
    parameters: SamplingParameters,
    chat_format: ChatFormat,
    tokenizer: Tokenizer,
) -> ToolSet:
    """Decides which calls a grammar holds to their schemas, and from which token.

    It puts the rules in `parameters`, whose grammar so far is the structured output's.
    """
    assert chat_format.tool_call
    answer = None
    if tools.required or raw.require_tool_call:
        tools = replace(tools, required=True).enforcing(tools.callable)
    elif parameters.grammar:
        if not (raw.json_schema or raw.json_object):
            raise InvalidRequest("with tools, the structured output must be JSON", "tools")
        answer = _answer_schema(raw)
        tools = tools.enforcing(tools.callable)
    elif tools.strict:
        tools = tools.enforcing(tools.strict)
        parameters.call_openers.add(tokens=[chat_format.tool_call.open])
        for text, leading in chat_format.spelled_openers(tools):
            tokens = tokenizer.encode(text, add_bos=False)
            parameters.call_openers.add(tokens=tokens, leading=leading)
    else:
        return tools
    parameters.options.require_tool_call = tools.required and chat_format.marks_calls
    parameters.grammar, parameters.grammar_has_calls = chat_format.call_grammar(tools, answer), True
    if len(parameters.grammar) > 2 * MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(
            f"tools make a grammar of over {2 * MAX_GRAMMAR_CHARACTERS} characters", "tools"
        )
    return tools


def bad_word_tokens(words: Sequence[str], tokenizer: Tokenizer) -> list[TokenIds]:
    """A word has other tokens after a space than at the start of a line, so both are barred."""
    check_count("bad_words", words, MAX_BAD_WORDS)
    if not all(0 < len(word.lstrip()) <= MAX_BAD_WORD_CHARACTERS for word in words):
        raise InvalidRequest(
            f"each of bad_words must have 1 to {MAX_BAD_WORD_CHARACTERS} characters", "bad_words"
        )
    spellings = (space + word.lstrip() for word in words for space in ("", " "))
    encoded = (tokenizer.encode(each, add_bos=False) for each in spellings)
    return [TokenIds(ids=ids) for ids in encoded if ids]


def _answer_schema(raw: GenerateRequest) -> dict[str, Any]:
    """Returns what llguidance is given for the request's `json_schema` or `json_object`."""
    _check_length(
        "json_schema", text := '{"type": "object"}' if raw.json_object else raw.json_schema
    )
    strict = raw.strict_schema or not raw.HasField("strict_schema")
    schema = parse_object("json_schema", text)
    return enforceable(schema, strict=strict, name="json_schema", style=JSON_STYLE)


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


def _check_length(name: str, text: str) -> None:
    if not 0 < len(text) <= MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"{name} must have 1 to {MAX_GRAMMAR_CHARACTERS} characters")
