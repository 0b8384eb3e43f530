"""From a request to /v1/messages to the chat that means the same."""

import json
from collections.abc import Sequence
from typing import Any

from paceline.router.api.anthropic import history
from paceline.router.api.anthropic.blocks import Tool
from paceline.router.api.anthropic.bodies import MessagesBody, ToolChoice
from paceline.router.api.openai import bodies as chat
from paceline.router.api.openai.placeholders import check_question
from paceline.router.api.openai.translation import check_content
from paceline.router.core.errors import InvalidRequest


def as_chat(body: MessagesBody, can_think: bool) -> chat.ChatBody:
    _check_edits(body)
    if body.resumption.get("token"):
        message = "resumption.token is not supported; send the turn so far as the last message"
        raise InvalidRequest(message, "resumption")
    if body.messages and (last := body.messages[-1]).role == "user":
        check_content(last, "messages")
    messages = history.chat_messages(body)
    tools = history.tools_on_offer(body)
    check_question(history.unread_in_question(body), messages, bool(tools), "messages")
    return body.as_chat(
        messages=messages,
        max_tokens=body.max_tokens,
        clamp_max_tokens=body.clamp_max_tokens,
        stop=[*body.stop_sequences, *([body.stop] if isinstance(body.stop, str) else body.stop)],
        tools=list(map(_tool, tools)),
        tool_choice=_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        response_format=_response_format(body),
        reasoning_effort=history.latest_effort(body),
        continue_final_message=_continues(body, messages),
        **_thinking(body, messages, can_think),
    )


def _check_edits(body: MessagesBody) -> None:
    """Claude Code sends one that keeps everything."""
    for edit in body.context_management.edits:
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise InvalidRequest(
                f"context_management cannot do {edit.type!r:.40}; edit the messages instead",
                "context_management",
            )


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


def _thinking(
    body: MessagesBody, messages: Sequence[chat.Message], can_think: bool
) -> dict[str, Any]:
    """Claude Code sets a budget whatever the model. One that cannot think keeps to any."""
    if (thinking := body.thinking) is None:
        return {}
    thinks = thinking.type != "disabled"
    if thinking.type == "between_tools":
        thinks = [each.role for each in messages if each.role != "system"][-1:] == ["tool"]
    switch = {"enable_thinking": thinks}
    fields: dict[str, Any] = {"chat_template_kwargs": switch | body.chat_template_kwargs}
    if can_think and thinking.type == "enabled" and body.thinking_token_budget is None:
        fields["thinking_token_budget"] = thinking.budget_tokens
    return fields
