"""The pick rule for text. tests/support/pick_oracle.py says the same, slowly.

Invariant: each row is picked as if the drafts before it were already the sequence's tokens, and
whatever a rejected draft changed is undone before the step ends.

A step's picks on their way from the device, and what each slot keeps of them.
"""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor

from paceline.common.grammars import GrammarCompiler, GrammarError
from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import Model
from paceline.proto.wire_pb2 import Admission, Outcome
from paceline.worker.sampling.constraints import Constraints, ConstraintState
from paceline.worker.sampling.rows import SampledRows, ScoredRows
from paceline.worker.sampling.rule import PendingSamples, SampleOrder, committed_rows
from paceline.worker.sampling.slot_sampling import (
    ClaimedRow,
    GrammarThreads,
    SlotSampling,
    describe_failure,
)

NOT_FINITE = "the model's logits are not finite"
NO_LEGAL_TOKEN = "no token is legal here: the grammar, min_tokens and the stop ids rule out all"


@dataclass
class VerifyRows:
    """An order's rows, as far as they can matter."""

    parameters: SlotSampling
    order: SampleOrder
    first: int  # the row after the slot's tokens
    states: list[ConstraintState] = field(default_factory=list)  # before each row's pick
    error: str = ""  # of the last of those rows


@dataclass
class ClaimRows:
    """An order's rows, in a reply that is being verified."""

    parameters: SlotSampling
    first: int
    rows: list[ClaimedRow]


SimpleRow = tuple[SlotSampling, SampleOrder, int]
"""The usual case, kept cheap: one row, with at most a temperature and a few barred tokens."""
OrderRows = VerifyRows | ClaimRows | SimpleRow


class LaunchedSamples:
    def __init__(
        self,
        backend: Backend,
        verifies: list[OrderRows],
        results: list[Tensor],
        scored: ScoredRows,
    ) -> None:
        self.tokens = results[1]
        self._download = backend.download(results)
        self._verifies, self._scored = verifies, scored

    def ready(self) -> bool:
        return self._download.ready()

    def commit(self) -> list[Outcome]:
        best, picks, *self._scores = self._download.get()
        self._best, self._picks = best.tolist(), picks.tolist()
        return [
            self._commit_simple(*each)
            if isinstance(each, tuple)
            else self._commit(each)
            if isinstance(each, VerifyRows)
            else self._commit_claim(each)
            for each in self._verifies
        ]

    def _commit_claim(self, claimed: ClaimRows) -> Outcome:
        """The picks, up to the first that differs."""
        own, outcome = claimed.parameters, Outcome()
        if not claimed.rows:
            assert own.claim
            failure = own.claim.failure
            return Outcome(error=describe_failure(failure) if failure else own.error, dead_end=True)
        for at, row in enumerate(claimed.rows, claimed.first):
            if (pick := self._picks[at]) < 0:
                outcome.dead_end = self._best[at] >= 0
                outcome.error = NO_LEGAL_TOKEN if outcome.dead_end else NOT_FINITE
                return outcome
            outcome.tokens.append(pick)
            if pick != row.token:
                return outcome
        outcome.complete, outcome.known_rows = row.completes, own.prepare_claim()
        return outcome

    def _commit_simple(self, own: SlotSampling, order: SampleOrder, row: int) -> Outcome:
        if (token := self._picks[row]) < 0:
            return self._commit(VerifyRows(own, order, row, [own.constraints.state]))
        own.constraints.advance(token)
        outcome = Outcome()
        outcome.tokens.append(token)
        return outcome

    def _commit(self, verify: VerifyRows) -> Outcome:
        outcome, options, read = Outcome(), verify.parameters.options, self._scored.read
        for row, token in enumerate(verify.order.scored, verify.first - len(verify.order.scored)):
            if self._best[row] < 0:
                return Outcome(error=NOT_FINITE)
            outcome.prompt_logprobs.append(read(self._scores, row, token, options.prompt_logprobs))
        if verify.states:
            self._keep_tokens(verify, outcome)
            outcome.dead_end = outcome.error not in ("", NOT_FINITE)
        if verify.parameters.wants_logprobs:
            for row, token in enumerate(outcome.tokens, verify.first):
                outcome.logprobs.append(read(self._scores, row, token, options.logprobs))
        return outcome

    def _keep_tokens(self, verify: VerifyRows, outcome: Outcome) -> None:
        parameters, reached = verify.parameters, len(verify.states)
        picks = self._picks[verify.first : verify.first + reached]
        rows = committed_rows(verify.order.drafts[: reached - 1], picks)
        *accepted, last = picks[:rows]
        outcome.tokens.extend(accepted)
        try:
            parameters.constraints.roll_back(state := verify.states[rows - 1])
        except GrammarError as error:  # the reply ends where it would have without drafts
            assert parameters.constraints.grammar
            del outcome.tokens[len(accepted) - state.parsed + parameters.constraints.grammar.kept :]
            outcome.error = describe_failure(error)
            return
        outcome.error = parameters.error or (verify.error if rows == reached else "")
        if last < 0 and not outcome.error:
            outcome.error = (
                NOT_FINITE if self._best[verify.first + rows - 1] < 0 else NO_LEGAL_TOKEN
            )
        if outcome.error:
            return
        outcome.tokens.append(last)
        for token in outcome.tokens:
            parameters.count(token)
        try:
            parameters.constraints.advance(last)
        except GrammarError as error:
            outcome.error = describe_failure(error)
        outcome.complete = parameters.constraints.state.complete
        if not (outcome.complete or outcome.error):
            parameters.end_step()


class TextSampler:
    """Keeps each slot's penalties and constraints, and picks all of a step's rows at once."""

    def __init__(self, backend: Backend, model: Model, grammars: GrammarCompiler) -> None:
        self._backend, self._model, self._threads = backend, model, GrammarThreads(grammars)
        self._slots: dict[int, SlotSampling] = {}

    def admit(self, admission: Admission) -> None:
        self._slots[admission.slot] = SlotSampling(self._model, self._threads, admission)

    def release(self, slot: int) -> None:
        self._slots.pop(slot).cancel()

    def bars_feeding(self, slots: Sequence[int]) -> bool:
        return any(self._slots[slot].is_watched for slot in slots)

    def unready(self, slots: Sequence[int], patience: float) -> set[int]:
        jobs = {job: slot for slot in slots if (job := self._slots[slot].job)}
        if not jobs:
            return set()
        seconds = patience if len(jobs) == len(slots) else 0
        return {jobs[job] for job in wait(jobs, seconds, FIRST_COMPLETED).not_done}

    def forced_tokens(self, slot: int) -> Sequence[int]:
        try:
            picks = self._slots[slot].prepared()
            return picks.constraints.forced_tokens() if picks.takes_drafts else ()
        except GrammarError:  # the pick will report it
            return ()

    def count_legal(self, slot: int, drafts: Sequence[int]) -> int:
        if not self._slots[slot].prepared().takes_drafts:
            return 0
        constraints, count = self._slots[slot].constraints, 0
        start = constraints.state
        while count < len(drafts) and _passes(constraints, drafts[count]):
            count += 1
        constraints.roll_back(start)
        return count

    def launch(self, logits: Tensor, orders: Sequence[SampleOrder]) -> PendingSamples:
        backend, sampled, scored = self._backend, SampledRows(), ScoredRows()
        best = backend.argmax(logits)
        # On a device that is still busy, skipping work is not worth waiting for.
        early = backend.download([best])
        known_best = early.get()[0].tolist() if early.ready() else None
        verifies: list[OrderRows] = []
        row = 0
        for order in orders:
            own = self._slots[order.slot]
            notable = own.constraints.notable if own.is_simple else None
            if notable is not None and order.rows == 1 and order.picks:
                if own.temperature or (notable and (not known_best or known_best[row] in notable)):
                    _sample_if_needed(own, row, sampled)
                verifies.append((own, order, row))
            elif own.claim and order.picks:
                verifies.append(_add_claimed_rows(own.prepared(), order.rows, row, sampled))
            else:
                verifies.append(verify := VerifyRows(own, order, row + len(order.scored)))
                _add_rows(verify, known_best, sampled, scored)
            row += order.rows
        picks = sampled.pick(backend, logits, best)
        scored.process(backend, logits, picks, sampled)
        results = [best, picks, *scored.score(backend, logits, picks)]
        return LaunchedSamples(backend, verifies, results, scored)


def _sample_if_needed(own: SlotSampling, row: int, sampled: SampledRows) -> None:
    mask = own.constraints.mask()
    if own.temperature or mask is not None:
        sampled.add(row, own.options, own.next_key(), None, mask)


def _add_claimed_rows(own: SlotSampling, count: int, first: int, sampled: SampledRows) -> ClaimRows:
    assert own.claim
    ready = own.claim.rows
    rows = [ready.popleft() for _ in range(min(count, len(ready)))]  # none, if its grammar failed
    for at, row in enumerate(rows, first):
        edits = own.penalties.edits() if own.penalties else None
        if own.temperature or edits or row.mask is not None:
            sampled.add(at, own.options, own.key_after(row.made), edits, row.mask)
        own.count(row.token)
    return ClaimRows(own, first, rows)


def _add_rows(
    verify: VerifyRows, known_best: list[int] | None, sampled: SampledRows, scored: ScoredRows
) -> None:
    order, first, options = verify.order, verify.first, verify.parameters.options
    processed_by = verify.parameters.processed_by
    if order.scored:
        rows = range(first - len(order.scored), first)
        scored.add(rows, options.prompt_logprobs, order.scored, processed_by)
    if order.picks:
        _advance_rows(verify, known_best, sampled)
    if verify.parameters.wants_logprobs:
        scored.add(range(first, first + len(verify.states)), options.logprobs, (), processed_by)


def _passes(constraints: Constraints, draft: int) -> bool:
    """Advances over a draft, if it is legal and another token can follow it."""
    with suppress(GrammarError):
        if constraints.allows(draft):
            if constraints.grammar:
                constraints.grammar.start_drafts()
            constraints.advance(draft)
            return not constraints.state.complete
    return False


def _advance_rows(verify: VerifyRows, known_best: list[int] | None, sampled: SampledRows) -> None:
    """Leaves the constraints somewhere among the drafts."""
    parameters, drafts = verify.parameters, verify.order.drafts
    constraints, penalties, options = (
        parameters.prepared().constraints,
        parameters.penalties,
        parameters.options,
    )
    for index in range(len(drafts) + 1):
        row, state = verify.first + index, constraints.state
        verify.states.append(state)
        if parameters.error:
            return
        best = known_best[row] if known_best and options.temperature == 0 else -1
        try:
            settled = best >= 0 and (not penalties or penalties.spare(best))
            settled = settled and constraints.allows(best)
            mask = None if settled else constraints.mask()
        except GrammarError as error:
            verify.error = describe_failure(error)
            return
        if not settled and (options.temperature or penalties or mask is not None):
            edits = penalties.edits() if penalties else None
            sampled.add(row, options, parameters.next_key(), edits, mask)
        if index == len(drafts) or (settled and best != drafts[index]):
            return
        if not _passes(constraints, drafts[index]):
            return
        penalties = penalties.with_draft(drafts[index]) if penalties else None
