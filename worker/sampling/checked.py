"""Samples a reply that is being checked, as if its expected tokens were the sequence's own.

The rules for its rows depend on no logit, so they are worked out ahead, many rows at a time. The
constraints never go back, as the first sample that differs ends the sequence.
"""

from collections import deque
from dataclasses import dataclass

from paceline.common.grammars import GrammarError
from paceline.kernels.interface.transfers import Array
from paceline.proto.control_pb2 import Model
from paceline.proto.limits import MOST_SCORED_ROWS
from paceline.proto.wire_pb2 import Admission
from paceline.worker.sampling.rows import Samples, StepRows
from paceline.worker.sampling.rule import Sampled, SampleOrder
from paceline.worker.sampling.slot_sampling import (
    GrammarThreads,
    PendingRows,
    SlotSampling,
    describe_failure,
)


@dataclass(slots=True)
class _ExpectedRow:
    """The token that a row should give, and the rules under which it is sampled."""

    token: int
    made: int  # the tokens of the reply before it
    mask: Array | None
    completes: bool = False  # the token completes the grammar


class CheckedSampling(SlotSampling):
    """Samples every row of a chunk, and keeps the samples up to the first that differs.

    It has one chunk in flight at most, so it is its own `PendingRows`.
    """

    def __init__(self, model: Model, threads: GrammarThreads, admission: Admission) -> None:
        made = len(admission.tokens) - admission.parameters.prompt_length
        # These come first, since the base class starts a grammar's job, which uses them.
        self._unprepared = deque(admission.parameters.expected_tokens[made:])
        self._ready: deque[_ExpectedRow] = deque()
        self._launched: list[_ExpectedRow] = []
        self._failure = ""  # of the grammar, after the last row that is ready
        super().__init__(model, threads, admission)
        self.bars_feeding = True
        if not self._has_grammar:
            self._prepare_rows()

    def add_rows(self, order: SampleOrder, first: int, rows: StepRows) -> PendingRows:
        if not order.samples:
            return super().add_rows(order, first, rows)
        self._wait_for_job()
        self._launched = [self._ready.popleft() for _ in range(min(order.rows, len(self._ready)))]
        for row, expected in enumerate(self._launched, first):
            edits = self._penalties.edits() if self._penalties else None
            if self._temperature or edits or expected.mask is not None:
                key = self._noise_key(expected.made)
                rows.sampled.add(row, self._options, key, edits, expected.mask)
            if self._penalties:
                self._penalties.advance(expected.token)
        return self

    def commit(self, first: int, samples: Samples) -> Sampled:
        if not self._launched:  # The grammar failed.
            return Sampled([], self._failure or self._error, dead_end=True)
        tokens: list[int] = []
        for row, expected in enumerate(self._launched, first):
            if (token := samples.tokens[row]) < 0:
                return samples.failed_at(row, tokens)
            tokens.append(token)
            if token != expected.token:
                return Sampled(tokens)
        return Sampled(tokens, complete=expected.completes, known_rows=self._prepare_next_chunk())

    def _prepare_next_chunk(self) -> int:
        """Returns how many rows are ready. A grammar's next rows are left to a job."""
        if not self._has_grammar:
            self._prepare_rows()
        elif not self._ready:
            self.job = self._threads.masks.submit(self._prepare_rows)
            return 0
        return len(self._ready)

    def _prepare_row(self) -> None:
        self._prepare_rows(1)  # More, if masks are slow, would hold up other grammars' starts.

    def _prepare_rows(self, count: int = MOST_SCORED_ROWS) -> None:
        """Readies up to `count` rows. It stops at a forbidden token, which no sample can equal."""
        constraints = self._constraints
        try:
            while self._unprepared and len(self._ready) < count:
                token = self._unprepared.popleft()
                row = _ExpectedRow(token, constraints.state.made, constraints.mask())
                self._ready.append(row)  # It is sampled even if the grammar fails on its token.
                if is_legal := constraints.allows(token):
                    constraints.advance(token)
                    row.completes = constraints.state.complete
                if row.completes or not is_legal:
                    self._unprepared.clear()
        except GrammarError as error:
            self._failure = describe_failure(error)
            self._unprepared.clear()
