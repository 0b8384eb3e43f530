"""Ways to say the same to a stricter template. `TemplateHabits` knows which ones it needs.

System messages in the middle of a chat, which agents send as reminders.

Many templates refuse them, or move them to the start, where they spoil the prefix cache. Nor can
they always be the user's: a user's turn makes a template drop the reasoning before it.
"""

from collections.abc import Iterator
from itertools import groupby

from paceline.router.frontend.formats.chat_format import (
    Message,
    calls_answered,
    joined,
    with_call_ids,
)


def first_systems(messages: list[Message]) -> int:
    """How many system messages the chat starts with."""
    return next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))


def as_users(result: Message) -> Message:
    return {"role": "user", "content": result["content"]}


def without_stray_results(messages: list[Message], after_any_reply: bool) -> Iterator[Message]:
    """Those that follow no call, or else no reply at all, become the user's."""
    expected = False
    for message in messages:
        if message["role"] != "tool":
            replied = message["role"] == "assistant"
            expected = "tool_calls" in message or (after_any_reply and replied)
        yield as_users(message) if message["role"] == "tool" and not expected else message


def with_matching_ids(messages: list[Message]) -> list[Message]:
    """Every call has an id, and a result that answers none is the user's."""
    if not all(call["id"] for each in messages for call in each.get("tool_calls", [])):
        messages = with_call_ids(messages, lambda _, number: f"call{number:05}")
    answered = calls_answered(messages)
    return [
        as_users(each) if each["role"] == "tool" and at not in answered else each
        for at, each in enumerate(messages)
    ]


def with_results_answered(messages: list[Message]) -> Iterator[Message]:
    """An empty reply parts a result from the user's next message."""
    last_role = ""
    for message in messages:
        if (last_role, message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": ""}
        yield message
        last_role = message["role"]


def alternating(messages: list[Message]) -> list[Message]:
    """With neighbours of one role joined, unless calls or their results would be lost."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": joined(run)} for run in runs]


def with_parameters(tool: Message) -> Message:
    empty = {"type": "object", "properties": {}}
    return tool | {
        "function": tool["function"] | {"parameters": tool["function"].get("parameters", empty)}
    }


def after_results(messages: list[Message]) -> list[Message]:
    """One that parts calls from their results waits until those are over."""
    ordered: list[Message] = []
    for in_gap, run in groupby(messages, key=lambda each: each["role"] in ("system", "tool")):
        part = list(run)
        if in_gap and ordered and "tool_calls" in ordered[-1]:
            part.sort(key=lambda each: each["role"] == "system")
        ordered += part
    return ordered


def as_other_roles(messages: list[Message], *, stray_results: bool) -> list[Message]:
    """Each joins the result before it, or else is the user's. The first message is not one.

    With `stray_results`, one that alone would end the model's reasoning is a result of its own.
    """
    runs = [list(run) for _, run in groupby(messages, key=lambda each: each["role"] == "system")]
    recast: list[Message] = []
    reasoned = False  # since the user last spoke
    for run, following in zip(runs, [*runs[1:], None], strict=True):
        user_follows = following is not None and following[0]["role"] == "user"
        if run[0]["role"] != "system":
            recast += run
            for each in run:
                reasoned = each["role"] != "user" and (reasoned or "reasoning" in each)
        elif recast[-1]["role"] == "tool":
            recast[-1] = recast[-1] | {"content": joined([recast[-1], *run])}
        elif stray_results and reasoned and not user_follows:
            recast.append({"role": "tool", "content": joined(run)})
        else:
            recast += [each | {"role": "user"} for each in run]
            reasoned = False
    return recast
