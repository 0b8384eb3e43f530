"""Keeps the homes in step: plans go out from rank 0, all agree on each pass, and results come back.

Only a home's first member takes part.

Invariant: rank 0's work here is the same for a home of any size, as it reads no home's spans.
"""

import time
from collections.abc import Sequence
from typing import Protocol

from paceline.proto.wire_pb2 import Offer, Plan, Ready, Result, Shape
from paceline.worker.parallel.channel import Channel
from paceline.worker.parallel.members import gather_ready


class Lockstep(Protocol):
    """All that a home's step loop knows of the router and the other homes."""

    others_are_busy: bool  # another home had rows in the last step

    def report_ready(self, ready: Ready) -> None:
        """The router hears this once every home has said it."""

    def has_plan(self) -> bool:
        """Says whether `receive_plan` would return at once."""

    def receive_plan(self) -> tuple[Plan, Result]:
        """Waits for a plan, whose first home is this one, and opens its result."""

    def agree(self, offer: Offer) -> Shape:
        """Waits until every home has made an offer, and returns the pass that follows."""

    def report(self, result: Result) -> None:
        """Sends this home's result of the oldest step that has not been reported."""


class Follower:
    """The lockstep of every home but rank 0's."""

    def __init__(self, leader: Channel) -> None:
        self._leader, self._step = leader, 0
        self.others_are_busy = False

    def report_ready(self, ready: Ready) -> None:
        self._leader.send(ready)

    def has_plan(self) -> bool:
        return self._leader.has_message()

    def receive_plan(self) -> tuple[Plan, Result]:
        plan = self._leader.receive(Plan)
        self._step = plan.step
        return plan, Result(step=plan.step)

    def agree(self, offer: Offer) -> Shape:
        offer.step = self._step
        self._leader.send(offer)
        shape = self._leader.receive(Shape)
        if not shape.drafting:
            self.others_are_busy = sum(shape.rows) > offer.rows
        return shape

    def report(self, result: Result) -> None:
        self._leader.send(result)


class Leader:
    """Rank 0's lockstep, which is also the router's only way to the homes."""

    def __init__(self, router: Channel, followers: Sequence[Channel]) -> None:
        self._router, self._followers, self._step = router, followers, 0
        self._sequences = 0  # on all the homes
        # If rank 0 is fed, a home that is not reports the last step before it makes its offer.
        self._early: dict[Channel, Result] = {}
        self.others_are_busy = False

    def report_ready(self, ready: Ready) -> None:
        gather_ready(ready, self._followers)
        self._router.send(ready)

    def has_plan(self) -> bool:
        return self._router.has_message()

    def receive_plan(self) -> tuple[Plan, Result]:
        started = time.perf_counter()
        plan = self._router.receive(Plan)
        waited, homes, self._step = time.perf_counter() - started, plan.homes[:], plan.step
        for follower, home in zip(self._followers, homes[1:], strict=True):
            follower.send(Plan(step=self._step, homes=[home], forget=plan.forget))
        result = Result(step=self._step)
        self._sequences -= sum([len(home.releases) for home in homes])
        if self._sequences:  # If not, rank 0 was waiting for clients rather than for the router.
            result.timings.wait = waited
        self._sequences += sum([len(home.admissions) for home in homes])
        return plan, result

    def agree(self, offer: Offer) -> Shape:
        shape = _shape_of([offer, *map(self._offer_of, self._followers)])
        shape.step = self._step
        if self._followers:
            self._followers[0].send_to_all(shape, self._followers[1:])
        if not shape.drafting:
            self.others_are_busy = sum(shape.rows) > offer.rows
        return shape

    def report(self, result: Result) -> None:
        started = time.perf_counter()
        for follower in self._followers:
            theirs = self._early.pop(follower, None) or follower.receive(Result)
            result.homes.extend(theirs.homes)
        result.timings.pick += time.perf_counter() - started  # They were still sampling.
        self._router.send(result)

    def _offer_of(self, follower: Channel) -> Offer:
        message: Offer | Result = follower.receive(Offer, Result)  # type: ignore[assignment]
        if isinstance(message, Offer):
            return message
        self._early[follower] = message
        return follower.receive(Offer)


def _shape_of(offers: Sequence[Offer]) -> Shape:
    if any(offer.drafting for offer in offers):
        return Shape(
            drafting=True,
            rows=[offer.rows if offer.drafting else 0 for offer in offers],
            output_rows=[offer.output_rows if offer.drafting else 0 for offer in offers],
        )
    rows, fed = [offer.rows for offer in offers], [offer.fed for offer in offers]
    return Shape(
        rows=rows,
        output_rows=[offer.output_rows for offer in offers],
        prefill=any(offer.prefill for offer in offers),
        fed=all(fed),
        bars_feeding=any(offer.bars_feeding for offer in offers),
        # A fed home has a result to report, which must not wait.
        waiting=not any(rows) and not any(fed) and any(offer.waiting for offer in offers),
        replies=[reply for offer in offers for reply in offer.replies[:]],
    )
