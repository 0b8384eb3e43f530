"""One slot's part in sampling text: what its rows need, and what it keeps of their samples.

Invariants:
- Each row is sampled as if the drafts before it were already the sequence's tokens, and whatever
  a rejected draft changed is undone before the step ends.
- No step waits for a grammar. While a slot has a `job`, only that job touches its constraints,
  and the thread on which a mask is made changes no token.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from paceline.common.grammars import SMALL_GRAMMAR_CHARACTERS, GrammarCompiler, GrammarError
from paceline.kernels.interface.noise import noise_key
from paceline.proto.control_pb2 import Model
from paceline.proto.wire_pb2 import Admission
from paceline.worker.sampling.constraints import Constraints, ConstraintState
from paceline.worker.sampling.grammar import Grammar
from paceline.worker.sampling.penalties import Penalties, has_penalties
from paceline.worker.sampling.rows import Samples, StepRows
from paceline.worker.sampling.rule import NOT_FINITE, Sampled, SampleOrder

SLOW_SECONDS = 0.005  # A grammar that takes this much of a step is slow.
_STEPS_TO_TRUST = 4  # It is trusted again after this many quick steps.


class PendingRows(Protocol):
    """An order's rows, waiting for their samples."""

    def commit(self, first: int, samples: Samples) -> Sampled:
        """Moves the slot past the tokens that it keeps. The order's rows start at `first`."""


class GrammarThreads:
    """Runs the slots' jobs, apart enough that no slow one holds up a small grammar's start."""

    def __init__(self, grammars: GrammarCompiler) -> None:
        self.grammars = grammars
        self.starts, self.masks = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self.large_starts = ThreadPoolExecutor(1)


class SlotSampling:
    """Keeps the penalties and constraints of a sequence that is being generated.

    If its grammar was slow lately, its masks are made between steps, and it takes no drafts.
    """

    def __init__(self, model: Model, threads: GrammarThreads, admission: Admission) -> None:
        parameters, options = admission.parameters, admission.parameters.options
        self._threads, self._options, self._temperature = threads, options, options.temperature
        self._prompt_length = parameters.prompt_length
        self._wants_logprobs = options.HasField("logprobs")
        self._processed_by = options if parameters.processed_logprobs else None
        self._constraints = Constraints(model, parameters)
        self._penalties = None
        if has_penalties(options):
            self._penalties = Penalties(model, options, admission.tokens[: self._prompt_length])
        self._has_grammar = bool(parameters.grammar)
        self._is_simple = not (self._has_grammar or self._penalties or self._wants_logprobs)
        self._simple_row = _SimpleRow(self._constraints)
        self._wary_steps = 0  # until a slow grammar is trusted again
        self._error = ""  # of a job
        self.bars_feeding = self._has_grammar
        self.job: Future[None] | None = None

        reply = admission.tokens[self._prompt_length :]
        self._penalise(reply)
        if self._has_grammar:
            is_small = len(parameters.grammar) <= SMALL_GRAMMAR_CHARACTERS
            starts = threads.starts if is_small else threads.large_starts
            self.job = starts.submit(self._start_grammar, parameters.grammar, reply)
        else:
            self._follow(reply)

    def cancel(self) -> None:
        if self.job:
            self.job.cancel()

    def forced_tokens(self) -> Sequence[int]:
        try:
            return self._constraints.forced_tokens() if self._takes_drafts() else ()
        except GrammarError:  # Sampling will meet the error again, and report it.
            return ()

    def count_legal(self, drafts: Sequence[int]) -> int:
        if not self._takes_drafts():
            return 0
        start, count = self._constraints.state, 0
        while count < len(drafts) and self._pass_draft(drafts[count]):
            count += 1
        self._constraints.roll_back(start)
        return count

    def add_rows(self, order: SampleOrder, first: int, rows: StepRows) -> PendingRows:
        """Adds what the order's rows, which start at `first`, need beyond their argmax."""
        notable = self._constraints.notable if self._is_simple else None
        if notable is None or order.rows != 1 or not order.samples:
            return self._add_verify(order, first, rows)
        best = rows.known_best
        if self._temperature or (notable and (not best or best[first] in notable)):
            mask = self._constraints.mask()
            if self._temperature or mask is not None:
                key = self._noise_key(self._constraints.state.made)
                rows.sampled.add(first, self._options, key, None, mask)
        return self._simple_row

    def _add_verify(self, order: SampleOrder, first: int, rows: StepRows) -> PendingRows:
        options, anchor = self._options, first + len(order.scored)
        if order.scored:
            scoring = range(first, anchor)
            rows.scored.add(scoring, options.prompt_logprobs, order.scored, self._processed_by)
        states: list[ConstraintState] = []
        error = ""
        if order.samples:
            self._wait_for_job()
            try:
                self._walk_drafts(order.drafts, anchor, rows, states)
            except GrammarError as failure:
                error = describe_failure(failure)
        if self._wants_logprobs:
            sampled = range(anchor, anchor + len(states))
            rows.scored.add(sampled, options.logprobs, (), self._processed_by)
        return _VerifyRows(self._commit_verify, order, states, error)

    def _walk_drafts(
        self, drafts: Sequence[int], anchor: int, rows: StepRows, states: list[ConstraintState]
    ) -> None:
        """Adds each row that can matter, and appends the state before it to `states`.

        It leaves the constraints somewhere among the drafts.
        """
        constraints, penalties = self._constraints, self._penalties
        known_best = None if self._temperature else rows.known_best
        for index in range(len(drafts) + 1):
            states.append(constraints.state)
            if self._error:
                return
            best = known_best[anchor + index] if known_best else -1
            keeps_best = (
                best >= 0 and (not penalties or penalties.spare(best)) and constraints.allows(best)
            )
            mask = None if keeps_best else constraints.mask()
            if not keeps_best and (self._temperature or penalties or mask is not None):
                edits = penalties.edits() if penalties else None
                key = self._noise_key(constraints.state.made)
                rows.sampled.add(anchor + index, self._options, key, edits, mask)
            if index == len(drafts) or (keeps_best and best != drafts[index]):
                return
            if not self._pass_draft(drafts[index]):
                return
            penalties = penalties.with_draft(drafts[index]) if penalties else None

    def _pass_draft(self, draft: int) -> bool:
        """Advances over a draft, and says whether it is legal with another token to follow."""
        constraints = self._constraints
        with suppress(GrammarError):
            if constraints.allows(draft):
                if constraints.grammar:
                    constraints.grammar.start_drafts()
                constraints.advance(draft)
                return not constraints.state.complete
        return False

    def _commit_verify(self, verify: "_VerifyRows", first: int, samples: Samples) -> Sampled:
        options, anchor = self._options, first + len(scored := verify.order.scored)
        if scored and min(samples.best[first:anchor]) < 0:
            return Sampled([], NOT_FINITE)
        kept = self._keep_tokens(verify, anchor, samples) if verify.states else Sampled([])
        if not (scored or self._wants_logprobs):
            return kept
        wanted = kept.tokens if self._wants_logprobs else ()
        return kept._replace(
            prompt_logprobs=samples.logprobs(first, scored, options.prompt_logprobs),
            logprobs=samples.logprobs(anchor, wanted, options.logprobs),
        )

    def _keep_tokens(self, verify: "_VerifyRows", anchor: int, samples: Samples) -> Sampled:
        """Keeps the accepted drafts and the sample after them, and rolls back the other drafts."""
        constraints, reached = self._constraints, len(verify.states)
        tokens = samples.tokens[anchor : anchor + reached]
        rows = _committed_rows(verify.order.drafts[: reached - 1], tokens)
        *accepted, last = tokens = tokens[:rows]
        try:
            constraints.roll_back(state := verify.states[rows - 1])
        except GrammarError as failure:  # The reply ends where it would have without drafts.
            assert constraints.grammar
            kept = accepted[: len(accepted) - state.parsed + constraints.grammar.kept]
            return Sampled(kept, describe_failure(failure), dead_end=True)
        if error := self._error or (verify.error if rows == reached else ""):
            return Sampled(accepted, error, dead_end=True)
        if last < 0:
            return samples.failed_at(anchor + rows - 1, accepted)
        self._penalise(tokens)
        try:
            constraints.advance(last)
        except GrammarError as failure:
            return Sampled(tokens, describe_failure(failure), dead_end=True)
        if constraints.grammar and not constraints.state.complete:
            self._watch_time(constraints.grammar)
        return Sampled(tokens, complete=constraints.state.complete)

    def _watch_time(self, grammar: Grammar) -> None:
        """Leaves the next mask to a job, if the grammar was slow lately."""
        was_slow = grammar.take_seconds() > SLOW_SECONDS
        self._wary_steps = _STEPS_TO_TRUST if was_slow else max(self._wary_steps - 1, 0)
        if self._wary_steps:
            self.job = self._threads.masks.submit(self._prepare_row)

    def _takes_drafts(self) -> bool:
        self._wait_for_job()
        return not (self._wary_steps or self._error)

    def _wait_for_job(self) -> None:
        job, self.job = self.job, None
        try:
            if job:
                job.result()
        except GrammarError as error:
            self._error = describe_failure(error)

    def _start_grammar(self, source: str, reply: Sequence[int]) -> None:
        self._constraints.bind(Grammar(self._threads.grammars, source))
        self._follow(reply)
        self._prepare_row()

    def _prepare_row(self) -> None:
        """Does the grammar's work for the next row ahead of its step."""
        self._constraints.mask()  # The grammar keeps it.

    def _follow(self, reply: Sequence[int]) -> None:
        for token in reply:
            self._constraints.advance(token)

    def _penalise(self, tokens: Sequence[int]) -> None:
        if self._penalties:
            for token in tokens:
                self._penalties.advance(token)

    def _noise_key(self, made: int) -> int:
        """Returns the key of the row after `made` tokens of the reply."""
        return noise_key(self._options.seed, self._prompt_length + made)


@dataclass(slots=True)
class _SimpleRow:
    """The usual case, kept cheap: one row, with at most a temperature and a few barred tokens.

    It holds nothing of any one step, so a slot reuses it.
    """

    constraints: Constraints

    def commit(self, first: int, samples: Samples) -> Sampled:
        if (token := samples.tokens[first]) < 0:
            return samples.failed_at(first, [])
        self.constraints.advance(token)
        return Sampled([token])


@dataclass(slots=True)
class _VerifyRows:
    """The general case: rows that score the prompt, then the anchor's and the drafts'."""

    on_samples: Callable[["_VerifyRows", int, Samples], Sampled]
    order: SampleOrder
    states: list[ConstraintState]  # before each sampled row that can matter
    error: str  # of the last of those rows

    def commit(self, first: int, samples: Samples) -> Sampled:
        return self.on_samples(self, first, samples)


def describe_failure(error: GrammarError) -> str:
    return f"the grammar failed: {error}"


def _committed_rows(drafts: Sequence[int], samples: Sequence[int]) -> int:
    """Counts the rows that stay in the cache: the anchor, then each draft up to the first miss."""
    rows = 1
    while rows <= len(drafts) and drafts[rows - 1] == samples[rows - 1]:
        rows += 1
    return rows
