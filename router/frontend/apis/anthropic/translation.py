"""Translates a request to /v1/messages to the chat that means the same.

Invariant: any block can stand anywhere, since a client cannot take back what its history holds.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from paceline.router.errors import InvalidRequest
from paceline.router.frontend.apis.anthropic.bodies import (
    Block,
    Compaction,
    Content,
    Document,
    Message,
    MessagesBody,
    SearchResult,
    TextBlock,
    ThinkingBlock,
    Tool,
    ToolChange,
    ToolChoice,
    ToolReference,
    ToolResult,
    ToolUse,
)
from paceline.router.frontend.apis.shared import bodies as chat
from paceline.router.frontend.apis.shared.placeholders import (
    as_record,
    check_question,
    is_unread,
    placeholder,
    text_of_other,
)
from paceline.router.frontend.apis.shared.translation import check_content
from paceline.router.frontend.apis.shared.turn_bodies import Other, as_messages, tool_result
from paceline.router.frontend.formats.chat_format import Call, Event, Reasoning, Text

# Claude Code's first line. It has a hash of the conversation, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_NEVER_SHOWN = "redacted_thinking", "fallback", "mcp_tool_listing"


def as_chat(body: MessagesBody, can_think: bool) -> chat.ChatBody:
    _check_edits(body)
    if body.resumption.get("token"):
        message = "resumption.token is not supported; send the turn so far as the last message"
        raise InvalidRequest(message, "resumption")
    if body.messages and (last := body.messages[-1]).role == "user":
        check_content(last, "messages")
    messages = _chat_messages(body)
    tools = _tools_on_offer(body)
    check_question(_unread_in_question(body), messages, bool(tools), "messages")
    return body.as_chat(
        messages=messages,
        max_tokens=body.max_tokens,
        clamp_max_tokens=body.clamp_max_tokens,
        stop=[*body.stop_sequences, *([body.stop] if isinstance(body.stop, str) else body.stop)],
        tools=list(map(_tool, tools)),
        tool_choice=_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        response_format=_response_format(body),
        reasoning_effort=_latest_effort(body),
        continue_final_message=_continues(body, messages),
        **_thinking(body, messages, can_think),
    )


def _chat_messages(body: MessagesBody) -> list[chat.Message]:
    """A system message stays in its place, so that the turns before it stay cached."""
    turns = _since_compaction(body.messages)
    last_user = max((at for at, each in enumerate(turns) if each.role == "user"), default=-1)
    messages = list(_system(body.system))
    for at, turn in enumerate(turns):
        if turn.role == "assistant":
            parts = map(_assistants_part, _blocks(turn.content))
            messages += list(as_messages(parts)) or [chat.Message(role="assistant")]
        elif turn.role == "user":
            messages += list(_users_messages(turn)) or [chat.Message(role="user")]
        elif not (turn.clear_at == "next_user_message" and at < last_user):
            messages += _system(turn.content)
    return messages


def _tools_on_offer(body: MessagesBody) -> list[Tool]:
    """A deferred tool is offered from the start, so finding it does not cost the prefix cache."""
    defined: dict[str, Tool] = {}
    removed: set[str] = set()
    for change in _tool_changes(body.messages):
        name = _name_in(change)
        if change.tool.definition:
            defined[name] = change.tool.definition
        if change.type == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
    declared = [defined.pop(tool.name, tool) for tool in body.tools]
    return [tool for tool in (*declared, *defined.values()) if tool.name not in removed]


def _latest_effort(body: MessagesBody) -> str:
    efforts = (each.output_config.effort for each in reversed(body.messages))
    return next(filter(None, efforts), body.output_config.effort)


def _unread_in_question(body: MessagesBody) -> Iterator[str]:
    for last in body.messages[-1:]:
        for block in _blocks(last.content) if last.role == "user" else ():
            if isinstance(block, Document) and not block.is_text:
                yield "document"
            elif isinstance(block, Other) and is_unread(block):
                yield block.type


def _blocks(content: Content) -> list[Block]:
    if isinstance(content, str):
        return [TextBlock(text=content)]
    return [block for block in content if not _is_blank(block)]


def _is_blank(block: Block) -> bool:
    if isinstance(block, Compaction):
        return not (block.content or block.tool_changes)
    return isinstance(block, Other) and block.type in _NEVER_SHOWN


def _since_compaction(turns: Sequence[Message]) -> Sequence[Message]:
    """The summary is a user's message, as templates want one first."""
    for at, turn in reversed(list(enumerate(turns))):
        for index, block in reversed(list(enumerate(blocks := _blocks(turn.content)))):
            if isinstance(block, Compaction) and block.content:
                after = blocks[index + 1 :]
                rest = [turn.model_copy(update={"content": after})] if after else []
                return [Message(role="user", content=block.content), *rest, *turns[at + 1 :]]
    return turns


def _tool_changes(turns: Sequence[Message]) -> Iterator[ToolChange]:
    for block in (block for turn in turns for block in _blocks(turn.content)):
        if isinstance(block, ToolChange):
            yield block
        elif isinstance(block, Compaction):
            yield from block.tool_changes


def _name_in(change: ToolChange) -> str:
    return (change.tool.definition or change.tool).name


def _system(content: Content) -> Iterator[chat.Message]:
    texts = map(_text_of_block, _blocks(content))
    kept = (rest for text in texts if (rest := _BILLING_HEADER.sub("", text)) or not text)
    if text := "\n".join(kept):
        yield chat.Message(role="system", content=text)


def _users_messages(turn: Message) -> Iterator[chat.Message]:
    for are_results, blocks in groupby(_blocks(turn.content), _is_result):
        if are_results:
            yield from map(_result, blocks)
        else:
            yield chat.Message(role="user", content=_text(list(blocks)))


def _assistants_part(block: Block) -> Event | chat.Message:
    """The result of another server's tool stands inside the assistant's turn."""
    if isinstance(block, ThinkingBlock):
        return Reasoning(block.thinking)
    if isinstance(block, ToolUse):
        return Call(json.dumps(block.input, ensure_ascii=False), 0, block.name, block.id)
    return _result(block) if _is_result(block) else Text(_text_of_block(block))


def _is_result(block: Block) -> bool:
    is_servers = isinstance(block, Other) and block.type.endswith("_tool_result")
    return is_servers or isinstance(block, ToolResult)


def _result(block: Block) -> chat.Message:
    return tool_result(str(getattr(block, "tool_use_id", "")), _text_of_block(block))


def _text(content: Content) -> str:
    return "\n".join(map(_text_of_block, _blocks(content)))


def _text_of_block(block: Block) -> str:
    match block:
        case TextBlock(text=text) | ThinkingBlock(thinking=text) | Compaction(content=text):
            return text
        case ToolResult(content=content):
            return as_record(content) if isinstance(content, dict) else _text(content)
        case Document(source=source) if block.is_text:
            return _lines(block.title, block.context, source.data or _text(source.content))
        case Document():
            return _lines(block.title, block.context, placeholder("document"))
        case SearchResult():
            return _lines(block.title, block.source, _text(block.content))
        case ToolReference():
            return f"The tool {block.tool_name} is available."
        case ToolChange():
            state = "available" if block.type == "tool_addition" else "no longer available"
            return f"The tool {_name_in(block)} is {state}."
        case Other() if _is_result(block):
            return as_record(block.fields.get("content", ""))
        case Other() if block.type != "browser_state":
            return text_of_other(block)
    return as_record(block.model_dump())


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))


def _check_edits(body: MessagesBody) -> None:
    """Refuses edits of the context, but for Claude Code's, which keeps everything."""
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
