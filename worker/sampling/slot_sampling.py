"""What the picker keeps for one slot, and the work on its grammar that no step waits for.

Invariant: while a slot has a `job`, only that job touches its constraints. Where a mask is worked
out changes no token.

A reply that is being verified, whose rows are picked as if its tokens were the sequence's.

The rules for its rows depend on no logit, so they are worked out ahead, many rows at a time. The
constraints never go back, as the first pick that differs ends the sequence.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from paceline.common.grammars import SMALL_GRAMMAR_CHARACTERS, GrammarCompiler, GrammarError
from paceline.kernels.interface.noise import noise_key
from paceline.kernels.interface.transfers import Array
from paceline.proto.control_pb2 import Model
from paceline.proto.limits import MOST_SCORED_ROWS
from paceline.proto.wire_pb2 import Admission
from paceline.worker.sampling.constraints import Constraints
from paceline.worker.sampling.grammar import Grammar
from paceline.worker.sampling.penalties import Penalties, has_penalties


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


SLOW_SECONDS = 0.005  # of a step, spent on one slot's grammar
_STEPS_TO_TRUST = 4


def describe_failure(error: GrammarError) -> str:
    return f"the grammar failed: {error}"


class GrammarThreads:
    """Each slot has at most one job. Slow masks and large grammars hold up no small one's start."""

    def __init__(self, grammars: GrammarCompiler) -> None:
        self.grammars = grammars
        self.starts, self.masks = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self.large_starts = ThreadPoolExecutor(1)


class SlotSampling:
    """If its grammar was slow lately, its masks are made between steps, and it takes no drafts."""

    def __init__(self, model: Model, threads: GrammarThreads, admission: Admission) -> None:
        parameters, self.error, self._threads = admission.parameters, "", threads
        self.options, self.prompt_length = parameters.options, parameters.prompt_length
        self.constraints = Constraints(model, parameters, None)
        self.has_grammar, self._wary_steps = bool(parameters.grammar), 0
        self.penalties = None
        if has_penalties(parameters.options):
            prompt = admission.tokens[: parameters.prompt_length]
            self.penalties = Penalties(model, parameters.options, prompt)
        self.temperature, self.wants_logprobs = (
            self.options.temperature,
            self.options.HasField("logprobs"),
        )
        self.processed_by = self.options if parameters.processed_logprobs else None
        reply = admission.tokens[parameters.prompt_length :]
        self.claim = None
        if parameters.expected_tokens:
            self.claim = Claim(parameters.expected_tokens[len(reply) :], self.constraints)
        self.is_watched = self.has_grammar or bool(self.claim)
        self.is_simple = not (self.is_watched or self.penalties or self.wants_logprobs)
        for token in reply:
            self.count(token)
        self.job: Future[None] | None = None
        if self.has_grammar:
            is_small = len(parameters.grammar) <= SMALL_GRAMMAR_CHARACTERS
            starts = threads.starts if is_small else threads.large_starts
            self.job = starts.submit(self._start, parameters.grammar, reply)
        else:
            self._follow(reply)
            self.prepare_claim()

    @property
    def takes_drafts(self) -> bool:
        return not (self._wary_steps or self.error)

    def next_key(self) -> int:
        return self.key_after(self.constraints.state.made)

    def key_after(self, made: int) -> int:
        return noise_key(self.options.seed, self.prompt_length + made)

    def prepared(self) -> Self:
        """Waits for its job."""
        job, self.job = self.job, None
        try:
            if job:
                job.result()
        except GrammarError as error:
            self.error = describe_failure(error)
        return self

    def count(self, token: int) -> None:
        if self.penalties:
            self.penalties.advance(token)

    def end_step(self) -> None:
        if grammar := self.constraints.grammar:
            was_slow, grammar.seconds = grammar.seconds > SLOW_SECONDS, 0
            self._wary_steps = _STEPS_TO_TRUST if was_slow else max(self._wary_steps - 1, 0)
            if self._wary_steps:
                self.job = self._threads.masks.submit(self._prepare_mask)

    def prepare_claim(self) -> int:
        """Returns how many of its rows are ready. A grammar's next ones are left to a job."""
        if not self.claim:
            return 0
        if not self.has_grammar:
            self.claim.prepare()
        elif not self.claim.rows:
            self.job = self._threads.masks.submit(self.claim.prepare)
            return 0
        return len(self.claim.rows)

    def cancel(self) -> None:
        if self.job:
            self.job.cancel()

    def _start(self, source: str, reply: Sequence[int]) -> None:
        self.constraints.grammar = Grammar(self._threads.grammars, source)
        self._follow(reply)
        if self.claim:
            self.claim.prepare(1)  # or slow masks would hold up the start of other grammars
        else:
            self._prepare_mask()

    def _follow(self, reply: Sequence[int]) -> None:
        for token in reply:
            self.constraints.advance(token)

    def _prepare_mask(self) -> None:
        self.constraints.mask()  # its grammar keeps it
