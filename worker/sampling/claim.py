"""A reply that is being verified, whose rows are picked as if its tokens were the sequence's.

The rules for its rows depend on no logit, so they are worked out ahead, many rows at a time. The
constraints never go back, as the first pick that differs ends the sequence.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.kernels.interface.transfers import Array
from paceline.proto.model.grammars import GrammarError
from paceline.proto.protocol.step_rows import MOST_SCORED_ROWS
from paceline.worker.sampling.constraints import Constraints


@dataclass(slots=True)
class ClaimedRow:
    token: int
    made: int  # tokens of the reply before it
    mask: Array | None
    completes: bool = False  # the grammar


class Claim:
    def __init__(self, tokens: Sequence[int], constraints: Constraints) -> None:
        """`constraints` will stand just before `tokens` when it is first prepared."""
        self.rows: deque[ClaimedRow] = deque()  # ready to pick
        self.failure: GrammarError | None = None  # after the last of those
        self._left, self._constraints = deque(tokens), constraints

    def prepare(self, rows: int = MOST_SCORED_ROWS) -> None:
        """It stops at a token that the rules forbid, which no pick can equal."""
        constraints = self._constraints
        try:
            while self._left and len(self.rows) < rows:
                row = ClaimedRow(self._left.popleft(), constraints.state.made, constraints.mask())
                self.rows.append(row)
                if is_legal := constraints.allows(row.token):
                    constraints.advance(row.token)
                    row.completes = constraints.state.complete
                if row.completes or not is_legal:
                    self._left.clear()
        except GrammarError as error:
            self.failure = error
            self._left.clear()
