"""The parts of a reply, in the order in which the model wrote them. Every API frames these."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True, slots=True)
class Text:
    """More of what the user is meant to read."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """More of the model's thinking."""

    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """More of a tool call's arguments, as JSON. A call's first event has its name and id."""

    text: str
    index: int
    name: str = ""
    id: str = ""


Event = Text | Reasoning | Call


def merged(events: Iterable[Event]) -> Iterator[Event]:
    """With one event for each run of text, of reasoning or of one call."""
    for _, run in groupby(events, lambda each: (type(each), getattr(each, "index", 0))):
        parts = list(run)
        if len(parts) == 1:
            yield parts[0]
        else:
            yield replace(parts[0], text="".join(part.text for part in parts))
