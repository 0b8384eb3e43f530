"""Runs the passes of a drafter that is split over the ranks as the model is.

Invariant: every rank runs every pass, so a failure in one ends the incarnation.
"""

from typing import Protocol

from torch import Tensor

from paceline.proto.wire_pb2 import Offer, Shape, VerifyCommand
from paceline.worker.parallel.lockstep import Lockstep
from paceline.worker.parallel.members import Members


class DraftExecutor(Protocol):
    """One rank's part of such a drafter."""

    def fit(self, command: VerifyCommand, shape: Shape) -> None:
        """Gives the command every home's counts."""

    def run(self, command: VerifyCommand, drafts: Tensor | None = None) -> Tensor:
        """Returns the logits, on a first member. That one has the `drafts` for any fed spans."""


class SharedPasses:
    """A first member's way to have all the ranks run a pass."""

    def __init__(self, executor: DraftExecutor, lockstep: Lockstep, members: Members) -> None:
        self._executor, self._lockstep, self._members = executor, lockstep, members

    def agree(self, command: VerifyCommand) -> Shape:
        """Waits until every other home has offered rows for the pass, or else its step."""
        rows = sum(span.width for span in command.spans)
        output_rows = sum(span.output_rows for span in command.spans)
        return self._lockstep.agree(Offer(drafting=True, rows=rows, output_rows=output_rows))

    def run(
        self, command: VerifyCommand, shape: Shape, index: int, drafts: Tensor | None = None
    ) -> Tensor:
        """Runs the home's pass of this index in the step."""
        command.step, command.draft_pass = shape.step, index
        self._executor.fit(command, shape)
        self._members.send(command)
        return self._executor.run(command, drafts)

    def join(self, shape: Shape) -> None:
        """Takes part in a pass that only other homes asked for."""
        self.run(VerifyCommand(), shape, 0)
