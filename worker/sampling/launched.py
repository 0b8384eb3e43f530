"""A step's picks on their way from the device, and what each slot keeps of them."""

from dataclasses import dataclass, field

from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.model.grammars import GrammarError
from paceline.proto.wire_pb2 import Outcome
from paceline.worker.sampling.claim import ClaimedRow
from paceline.worker.sampling.constraints import ConstraintState
from paceline.worker.sampling.rows import ScoredRows
from paceline.worker.sampling.rule import PickOrder, committed_rows
from paceline.worker.sampling.slot_picks import SlotPicks, describe_failure

NOT_FINITE = "the model's logits are not finite"
NO_LEGAL_TOKEN = "no token is legal here: the grammar, min_tokens and the stop ids rule out all"


@dataclass
class VerifyRows:
    """An order's rows, as far as they can matter."""

    parameters: SlotPicks
    order: PickOrder
    first: int  # the row after the slot's tokens
    states: list[ConstraintState] = field(default_factory=list)  # before each row's pick
    error: str = ""  # of the last of those rows


@dataclass
class ClaimRows:
    """An order's rows, in a reply that is being verified."""

    parameters: SlotPicks
    first: int
    rows: list[ClaimedRow]


SimpleRow = tuple[SlotPicks, PickOrder, int]
"""The usual case, kept cheap: one row, with at most a temperature and a few barred tokens."""
OrderRows = VerifyRows | ClaimRows | SimpleRow


class LaunchedPicks:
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
        outcome.complete, outcome.checkable = row.completes, own.prepare_claim()
        return outcome

    def _commit_simple(self, own: SlotPicks, order: PickOrder, row: int) -> Outcome:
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
