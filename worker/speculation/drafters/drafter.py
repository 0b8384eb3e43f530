"""The seams for speculation. A drafter only suggests tokens, so it can never change a reply."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from paceline.proto.wire_pb2 import Admission, HomePlan, Shape, SharedReply


@dataclass(slots=True)
class DraftOrder:
    """Asks for a slot's drafts."""

    slot: int
    tokens: Sequence[int]  # the slot's whole history; it only grows until the slot is released
    limit: int


@dataclass(slots=True)
class Proposal:
    """Drafts on offer, of which the controller may take the first few."""

    tokens: Sequence[int] = ()
    confidence: int = 0  # the length of a match, or 0 for a model's
    certain: int = 0  # leading tokens that the request's rules force
    recalled: bool = False  # the match is in an earlier reply
    odds: Sequence[float] = ()  # a model's own guess at each token's log-odds, if it makes one


class Drafter(Protocol):
    """A drafter that copies. It needs only tokens."""

    def admit(self, admission: Admission, tokens: Sequence[int]) -> None:
        """Starts a slot. `tokens` is its history, which goes on growing."""

    def propose(self, orders: Sequence[DraftOrder]) -> list[Proposal]:
        """Returns, for each order, up to `limit` tokens that may follow its history."""

    def release(self, slot: int) -> None:
        """Forgets the slot, whose next user is another sequence."""

    def forget(self) -> None:
        """Drops whatever it has kept of released slots."""

    def take_replies(self) -> list[SharedReply]:
        """Returns what it has for the other homes since the last call."""

    def add_reply(self, reply: SharedReply) -> None:
        """Takes what a drafter of its kind gave on another home."""


class Pace(Enum):
    """How a model's passes make drafts."""

    BLOCK = "all in one pass"
    COUNTED = "one a pass, to a count that is fixed before the first"
    WATCHED = "one a pass, and the home sees each before it asks for the next"


GoOn = Callable[[Mapping[int, Proposal]], Collection[int]]
"""Given each slot's drafts so far, this returns the slots for which another pass pays."""


class ModelSource(Protocol):
    """The host's side of a model that drafts."""

    pace: Pace
    # This times one pass over the latest orders. It is None if there was much to catch up on.
    pass_seconds: float | None

    def begin(self, plan: HomePlan, *, forget: bool) -> None:
        """Sees every plan, whether or not anything is drafted."""

    def join(self, shape: Shape) -> None:
        """Takes part in a pass that only other homes asked for."""

    def room(self, order: DraftOrder) -> int:
        """Returns the most drafts that it can make for the order."""

    def propose(self, orders: Sequence[DraftOrder], go_on: GoOn) -> list[Proposal]: ...
