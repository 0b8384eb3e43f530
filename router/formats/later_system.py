"""System messages in the middle of a chat, which agents send as reminders.

Many templates refuse them, or move them to the start, where they spoil the prefix cache. Nor can
they always be the user's: a user's turn makes a template drop the reasoning before it.
"""

from itertools import groupby

from paceline.router.formats.history import Message, joined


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
