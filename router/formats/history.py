"""A conversation as chat templates get it."""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import count
from typing import Any

Message = dict[str, Any]
CallPlace = tuple[int, int]  # the index of a message, and of a call in it


def joined(messages: list[Message]) -> str:
    """Their contents, as paragraphs."""
    return "\n\n".join(filter(None, (each["content"] for each in messages)))


def calls_answered(messages: list[Message]) -> dict[int, CallPlace]:
    """By the index of each result that has one. Ids may be empty, or repeat."""
    answered: dict[int, CallPlace] = {}
    waiting: defaultdict[str, deque[CallPlace]] = defaultdict(deque)
    for at, message in enumerate(messages):
        for index, call in enumerate(message.get("tool_calls", [])):
            same = waiting[call["id"]]
            if same and same[0][0] != at:
                same.clear()  # an earlier turn's, which got no result
            same.append((at, index))
        if message["role"] == "tool" and (same := waiting[message.get("tool_call_id", "")]):
            answered[at] = same.popleft()
    return answered


def with_call_ids(messages: list[Message], call_id: Callable[[str, int], str]) -> list[Message]:
    """Each call, and its result, gets an id from its name and its number in the conversation."""
    numbers, renamed = count(), list(messages)
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [c | {"id": call_id(c["function"]["name"], next(numbers))} for c in calls]
            renamed[at] = message | {"tool_calls": calls}
    for at, (caller, index) in calls_answered(messages).items():
        renamed[at] = messages[at] | {"tool_call_id": renamed[caller]["tool_calls"][index]["id"]}
    return renamed
