"""Fits earlier turns and tools to what gpt-oss's template can show."""

import json
from collections.abc import Iterator
from typing import Any

from paceline.router.formats.history import Message, calls_answered


def one_call_each(messages: list[Message]) -> Iterator[Message]:
    """The template shows only a message's first call, and names a result after the latest call."""
    results = {place: at for at, place in calls_answered(messages).items()}
    moved = set(results.values())
    for at, message in enumerate(messages):
        calls, reasoning = message.get("tool_calls", []), message.get("reasoning")
        if not calls and at not in moved:
            yield message | {"thinking": reasoning} if reasoning else message
        for index, call in enumerate(calls):
            part = {"role": message["role"], "content": "", "tool_calls": [call]}
            # Beside a call it shows either as analysis, and refuses to have both.
            thinking = "\n\n".join(filter(None, (reasoning, message["content"])))
            yield part | {"thinking": thinking} if thinking and index == 0 else part
            if (at, index) in results:
                yield messages[results[at, index]]


def shown_tool(tool: Message) -> Message:
    """The template joins these to strings: a description, and the default of a choice."""
    function = {"description": "", **tool["function"]}
    properties = function.get("parameters", {}).get("properties")
    if isinstance(properties, dict):
        shown = {key: _with_text_default(schema) for key, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": shown}
    return tool | {"function": function}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(default := schema.get("default", ""), str):
        return schema | {"default": json.dumps(default, ensure_ascii=False)}
    return schema
