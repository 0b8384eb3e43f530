"""From a request to /v1/messages to the chat that means the same."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from paceline.router.api.anthropic.bodies import Block, Message, MessagesBody, Tool, ToolChoice
from paceline.router.api.openai import bodies as chat
from paceline.router.api.turns.body import assistant_message
from paceline.router.core.errors import InvalidRequest
from paceline.router.formats.events import Call, Event, Reasoning, Text

# Claude Code's first block. It has a hash of the request, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def as_chat(body: MessagesBody, can_think: bool) -> chat.ChatBody:
    _check_edits(body)
    messages = [*_system(body.system), *(m for each in body.messages for m in _messages(each))]
    return body.as_chat(
        messages=messages,
        max_tokens=body.max_tokens,
        stop=[*body.stop_sequences, *([body.stop] if isinstance(body.stop, str) else body.stop)],
        tools=list(map(_tool, body.tools)),
        tool_choice=_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        response_format=_response_format(body),
        reasoning_effort=body.output_config.effort,
        continue_final_message=_continues(body, messages),
        **_thinking(body, can_think),
    )


def _check_edits(body: MessagesBody) -> None:
    """Claude Code sends one that keeps everything."""
    for edit in body.context_management.edits:
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise InvalidRequest(
                f"context_management cannot do {edit.type!r:.40}; edit the messages instead",
                "context_management",
            )


def _system(system: str | Sequence[Block]) -> Iterator[chat.Message]:
    if not isinstance(system, str):
        system = _text([block for block in system if not block.text.startswith(_BILLING_HEADER)])
    if system:
        yield chat.Message(role="system", content=system)


def _messages(message: Message) -> Iterator[chat.Message]:
    """A system message stays in its place, so that the turns before it stay cached."""
    if isinstance(message.content, str) or not message.content:
        yield chat.Message(role=message.role, content=_text(message.content))
    elif message.role == "assistant":
        shown = (block for block in message.content if block.type != "redacted_thinking")
        yield assistant_message(list(map(_assistants_part, shown)))
    else:
        for are_results, blocks in groupby(message.content, lambda b: b.type == "tool_result"):
            if are_results:
                yield from map(_result, blocks)
            else:
                yield chat.Message(role=message.role, content=_text(list(blocks)))


def _assistants_part(block: Block) -> Event:
    if block.type == "thinking":
        return Reasoning(block.thinking)
    if block.type == "tool_use":
        return Call(json.dumps(block.input, ensure_ascii=False), 0, block.name, block.id)
    return Text(_text([block]))


def _result(block: Block) -> chat.Message:
    if isinstance(block.content, dict):
        raise InvalidRequest("a tool_result's content must be text or a list of blocks", "messages")
    return chat.Message(role="tool", content=_text(block.content), tool_call_id=block.tool_use_id)


def _text(content: str | Sequence[Block]) -> str:
    if isinstance(content, str):
        return content
    for block in content:
        if block.type != "text":
            message = f"a block of type {block.type!r:.40} is not supported where text is expected"
            raise InvalidRequest(message, "messages")
    return "\n".join(block.text for block in content)


def _continues(body: MessagesBody, messages: Sequence[chat.Message]) -> bool:
    """In this API, the assistant's last words are the start of its reply."""
    if body.model_fields_set & {"continue_final_message", "add_generation_prompt"}:
        return body.continue_final_message
    return any(last.role == "assistant" and not last.tool_calls for last in messages[-1:])


def _tool(tool: Tool) -> chat.Tool:
    if tool.type != "custom":
        message = f"tools of type {tool.type!r:.40} are not supported; give an input_schema"
        raise InvalidRequest(message, "tools")
    description = tool.description
    if tool.input_examples:
        description += f"\n\nExample inputs: {json.dumps(tool.input_examples, ensure_ascii=False)}"
    function = chat.Function(
        name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )
    return chat.Tool(function=function)


def _choice(choice: ToolChoice) -> str | chat.Tool:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if not choice.name:
        raise InvalidRequest("tool_choice.name is missing", "tool_choice")
    return chat.Tool(function=chat.Function(name=choice.name))


def _response_format(body: MessagesBody) -> chat.ResponseFormat | None:
    if body.output_config.format and body.output_format:
        raise InvalidRequest("give only one of output_config.format and output_format")
    if (shape := body.output_config.format or body.output_format) is None:
        return None
    schema = {"schema": shape.definition}
    return chat.ResponseFormat.model_validate({"type": shape.type, "json_schema": schema})


def _thinking(body: MessagesBody, can_think: bool) -> dict[str, Any]:
    """Claude Code sets a budget whatever the model. One that cannot think keeps to any."""
    if (thinking := body.thinking) is None:
        return {}
    switch = {"enable_thinking": thinking.type != "disabled"}
    fields: dict[str, Any] = {"chat_template_kwargs": switch | body.chat_template_kwargs}
    if can_think and thinking.type == "enabled" and body.thinking_token_budget is None:
        fields["thinking_token_budget"] = thinking.budget_tokens
    return fields
