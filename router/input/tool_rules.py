"""Decides which of a chat's calls a grammar holds to their schemas, and from which token."""

from dataclasses import replace

from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.wire_pb2 import PickParameters
from paceline.router.core.errors import InvalidRequest
from paceline.router.formats.chat_format import ChatFormat
from paceline.router.formats.tokenizer import Tokenizer
from paceline.router.formats.tool_set import ToolSet
from paceline.router.input.structured_output import MAX_GRAMMAR_CHARACTERS, answer_schema


def enforce_tools(
    tools: ToolSet,
    raw: GenerateRequest,
    parameters: PickParameters,
    chat_format: ChatFormat,
    tokenizer: Tokenizer,
) -> ToolSet:
    """Puts the calls' rules in `parameters`, whose grammar so far is the structured output's."""
    assert chat_format.tool_call
    answer = None
    if tools.required or raw.require_tool_call:
        tools = replace(tools, required=True).enforcing(tools.callable)
    elif parameters.grammar:
        if not (raw.json_schema or raw.json_object):
            raise InvalidRequest("with tools, the structured output must be JSON", "tools")
        answer = answer_schema(raw)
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
