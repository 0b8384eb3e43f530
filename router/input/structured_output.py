"""Writes a request's structured output as a grammar for llguidance."""

import json

from llguidance import LLMatcher, grammar_from

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.core.errors import InvalidRequest
from paceline.router.core.json_input import parse_object
from paceline.router.formats.call_syntax import JSON_STYLE

MAX_GRAMMAR_CHARACTERS = 1 << 17


def grammar_source(raw: GenerateRequest) -> str:
    """The request's structured output in llguidance's format, or nothing.

    A `grammar` is left as it is: converting GBNF can take long, so its trial does that.
    """
    kind = raw.WhichOneof("structured_output")
    if kind is None or (kind == "json_object" and not raw.json_object):
        return ""
    if kind == "choice":
        text = json.dumps(list(raw.choice.values), ensure_ascii=False) if raw.choice.values else ""
    else:
        text = '{"type": "object"}' if kind == "json_object" else getattr(raw, kind)
    if not 0 < len(text) <= MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"{kind} must have 1 to {MAX_GRAMMAR_CHARACTERS} characters")
    try:
        if kind == "json_object" or kind == "json_schema":
            return _json_grammar(kind, text)
        return text if kind == "grammar" else grammar_from(kind, text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{kind} is not valid: {error!s:.400}") from None


def _json_grammar(name: str, schema: str) -> str:
    return LLMatcher.grammar_from_json_schema(parse_object(name, schema), JSON_STYLE)  # type: ignore[arg-type]
