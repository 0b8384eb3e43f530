"""A request for one turn. It is recast as a chat's body, so that both give the same tokens."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from paceline.router.api.openai.bodies import (
    Call,
    CalledFunction,
    ChatBody,
    Message,
    Sampling,
    Templating,
)
from paceline.router.formats import events


class TurnBody(Sampling, Templating):
    """The fields that every API spells as a chat does."""

    def as_chat(self, **recast: Any) -> ChatBody:
        """`recast` holds the API's own fields, under a chat's names. None means absent."""
        shared = self.model_fields_set & TurnBody.model_fields.keys()
        return ChatBody(**{name: getattr(self, name) for name in shared} | recast)


def assistant_message(parts: Sequence[events.Event]) -> Message:
    """Undoes a reply's cut into parts, to give what a chat's reply would have held.

    Neighbours of one kind cannot be a reply's, and are joined as a chat's parts are.
    """
    runs = [(kind, "\n".join(part.text for part in run)) for kind, run in groupby(parts, type)]
    return Message(
        role="assistant",
        content="".join(text for kind, text in runs if kind is events.Text),
        reasoning="".join(text for kind, text in runs if kind is events.Reasoning),
        tool_calls=[
            Call(id=part.id, function=CalledFunction(name=part.name, arguments=part.text))
            for part in parts
            if isinstance(part, events.Call)
        ],
    )
