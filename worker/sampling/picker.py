"""The pick rule for text. tests/support/pick_oracle.py says the same, slowly.

Invariant: each row is picked as if the drafts before it were already the sequence's tokens, and
whatever a rejected draft changed is undone before the step ends.
"""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress

from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.control_pb2 import Model
from paceline.proto.model.grammars import GrammarCompiler, GrammarError
from paceline.proto.wire_pb2 import Admission
from paceline.worker.sampling.constraints import Constraints
from paceline.worker.sampling.launched import (
    ClaimRows,
    LaunchedPicks,
    OrderRows,
    VerifyRows,
)
from paceline.worker.sampling.rows import SampledRows, ScoredRows
from paceline.worker.sampling.rule import PendingPicks, PickOrder
from paceline.worker.sampling.slot_picks import GrammarThreads, SlotPicks, describe_failure


class Picker:
    """Keeps each slot's penalties and constraints, and picks all of a step's rows at once."""

    def __init__(self, backend: Backend, model: Model, grammars: GrammarCompiler) -> None:
        self._backend, self._model, self._threads = backend, model, GrammarThreads(grammars)
        self._slots: dict[int, SlotPicks] = {}

    def admit(self, admission: Admission) -> None:
        self._slots[admission.slot] = SlotPicks(self._model, self._threads, admission)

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

    def launch(self, logits: Tensor, orders: Sequence[PickOrder]) -> PendingPicks:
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
        return LaunchedPicks(backend, verifies, results, scored)


def _sample_if_needed(own: SlotPicks, row: int, sampled: SampledRows) -> None:
    mask = own.constraints.mask()
    if own.temperature or mask is not None:
        sampled.add(row, own.options, own.next_key(), None, mask)


def _add_claimed_rows(own: SlotPicks, count: int, first: int, sampled: SampledRows) -> ClaimRows:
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
