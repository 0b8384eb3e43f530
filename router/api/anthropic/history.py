"""A conversation's blocks as a chat's messages, and the tools and effort that they leave in force.

Invariant: any block can stand anywhere, since a client cannot take back what its history holds.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from paceline.router.api.anthropic.blocks import (
    Block,
    Compaction,
    Content,
    Document,
    SearchResult,
    TextBlock,
    ThinkingBlock,
    Tool,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
)
from paceline.router.api.anthropic.bodies import Message, MessagesBody
from paceline.router.api.openai import bodies as chat
from paceline.router.api.openai.placeholders import placeholder
from paceline.router.api.turns.body import as_messages, tool_result
from paceline.router.api.turns.open_fields import Other
from paceline.router.api.turns.unread import as_record, is_unread, text_of_other
from paceline.router.formats.events import Call, Event, Reasoning, Text

# Claude Code's first line. It has a hash of the conversation, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_NEVER_SHOWN = "redacted_thinking", "fallback", "mcp_tool_listing"


def chat_messages(body: MessagesBody) -> list[chat.Message]:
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


def tools_on_offer(body: MessagesBody) -> list[Tool]:
    """A deferred tool is offered from the start, so finding it does not cost the prefix cache."""
    defined: dict[str, Tool] = {}
    removed: set[str] = set()
    for change in _tool_changes(body.messages):
        name = _name_in(change)
        if change.tool.definition:
            defined[name] = change.tool.definition
        (removed.add if change.type == "tool_removal" else removed.discard)(name)
    declared = [defined.pop(tool.name, tool) for tool in body.tools]
    return [tool for tool in (*declared, *defined.values()) if tool.name not in removed]


def latest_effort(body: MessagesBody) -> str:
    efforts = (each.output_config.effort for each in reversed(body.messages))
    return next(filter(None, efforts), body.output_config.effort)


def unread_in_question(body: MessagesBody) -> Iterator[str]:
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
