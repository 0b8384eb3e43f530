"""Output stages decide, from token ids alone, which tokens a sequence keeps and where it ends.

Invariant: the tokens that are kept cannot depend on how steps grouped them. At each token a stop id
comes first, then the grammar's end, then the length, and the first hit discards the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from paceline.proto.inference_pb2 import Logprobs
from paceline.proto.routed_experts import row_bytes
from paceline.proto.tokens import pack, unpack
from paceline.proto.wire_pb2 import Outcome
from paceline.router.errors import DeadEnd, GenerationFailed, RequestError
from paceline.router.request import Request
from paceline.router.updates import Ending, TokenUpdate


class OutputStage(ABC):
    """All that the scheduler knows of a kind of reply. It asks before it caches or plans a row."""

    runs_ahead = True  # A step may be planned for it while another is in flight.
    samples_in_prefill = False  # Prefill chunks that follow the prompt have logits at every row.

    def __init__(self, request: Request) -> None:
        self.ending: Ending | None = None
        self.known_rows = 0  # So many further rows have known tokens, and may be prefilled.
        self._choice, self._room = request.choice, request.options.max_tokens

    @property
    def ended(self) -> bool:
        return self.ending is not None

    @abstractmethod
    def commit(self, outcome: Outcome) -> TokenUpdate | None:
        """Returns the tokens that join the sequence and its ending, or None if it has neither."""

    @property
    def is_plain(self) -> bool:
        """If so, it need see only those tokens that reach a stop id or the length."""
        return False

    def note_unseen(self, tokens: int) -> None:
        """Counts tokens that joined the sequence while it was plain."""
        self._room -= tokens

    def end(self, ending: Ending) -> None:
        """Takes a frontend's word for how the sequence has ended."""
        self.ending = ending

    def ids_of(self, history: Sequence[int]) -> Sequence[int]:
        """Spells a sequence's tokens as the ranks read them."""
        return history

    def forget_prompt_logprobs(self) -> None:  # noqa: B027
        """Drops those gathered so far, as other weights will score the prompt again."""


def output_stage_for(request: Request) -> OutputStage:
    if request.parameters.codebooks:
        return SpeechStage(request)
    if request.parameters.expected_tokens:
        return ExpectedTokensStage(request)
    return TextStage(request)


class TextStage(OutputStage):
    """Ends at a stop id, at the grammar's end or at `max_tokens`."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._stop_ids = request.stop_ids
        self._wants_logprobs = request.options.HasField("logprobs")
        self._prompt_logprobs: list[Logprobs] = []
        self._has_sampled = False
        shape = request.routed_experts
        self._routed = _RoutedRows(row_bytes(shape)) if shape else None

    def commit(self, outcome: Outcome) -> TokenUpdate | None:
        tokens = outcome.tokens[:]
        self.ending = self._cut(tokens, outcome.complete)
        error = _error_of(outcome) if outcome.error and self.ending is None else None
        prompt_logprobs: Sequence[Logprobs] = ()
        if self._routed:
            error = self._routed.add(outcome, are_final=self._has_sampled) or error
        if not self._has_sampled:
            self._prompt_logprobs += outcome.prompt_logprobs
            if tokens:
                prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, []
                self._has_sampled = True
        if error:
            self.ending = Ending.ERROR
        elif not tokens:
            return None
        logprobs = _encoded(outcome.logprobs[: len(tokens)]) if self._wants_logprobs else ()
        routed = self._routed.take() if self._routed else b""
        return TokenUpdate(
            self._choice, tokens, self.ending, logprobs, error, prompt_logprobs, routed
        )

    @property
    def is_plain(self) -> bool:
        return self._has_sampled and not self._routed

    def forget_prompt_logprobs(self) -> None:
        self._prompt_logprobs.clear()

    def _cut(self, tokens: list[int], complete: bool) -> Ending | None:
        """Deletes the tokens past the sequence's end, and returns that end if they reach it."""
        ending = None
        if complete and 0 < len(tokens) <= self._room:
            ending = Ending.COMPLETE
        elif len(tokens) >= self._room:
            del tokens[self._room :]
            ending = Ending.LENGTH
        if not self._stop_ids.isdisjoint(tokens):
            stop = next(at for at, token in enumerate(tokens) if token in self._stop_ids)
            del tokens[stop + 1 :]
            ending = Ending.STOP_ID
        self._room -= len(tokens)
        return ending


class ExpectedTokensStage(TextStage):
    """Holds a reply to the tokens that a client expects, and ends where they differ or run out.

    Those tokens are known beforehand, so prefill chunks read them and sample at every row.
    """

    runs_ahead = False  # The result in flight will allow a whole chunk, whose rows cost far less.
    samples_in_prefill = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._expected, self._matched = request.parameters.expected_tokens, 0

    @property
    def is_plain(self) -> bool:
        return False

    def commit(self, outcome: Outcome) -> TokenUpdate | None:
        self.known_rows = outcome.known_rows
        tokens = outcome.tokens[:]
        expected = self._expected[self._matched : self._matched + len(tokens)]
        if differs := tokens != expected:
            pairs = enumerate(zip(tokens, expected, strict=False))
            del tokens[next((at for at, (made, due) in pairs if made != due), len(expected)) :]
        self.ending, error = self._cut(tokens, outcome.complete), None
        self._matched += len(tokens)
        if self.ending is None:
            if outcome.error and not outcome.dead_end:
                self.ending, error = Ending.ERROR, GenerationFailed(outcome.error)
            elif outcome.error or differs or self._matched == len(self._expected):
                self.ending = Ending.MISMATCH
            elif not tokens:
                return None
        return TokenUpdate(self._choice, tokens, self.ending, error=error)


class SpeechStage(OutputStage):
    """Its token is a row of ids, one for each codebook, and a step makes at most one."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._codebooks = request.parameters.codebooks

    def commit(self, outcome: Outcome) -> TokenUpdate | None:
        tokens, error = pack(outcome.tokens, self._codebooks), None
        self._room -= len(tokens)
        if outcome.error:
            self.ending, error = Ending.ERROR, GenerationFailed(outcome.error)
        elif not tokens:
            return None
        elif outcome.complete:
            self.ending = Ending.COMPLETE
        elif not self._room:
            self.ending = Ending.LENGTH
        return TokenUpdate(self._choice, tokens, self.ending, _encoded(outcome.logprobs), error)

    def ids_of(self, history: Sequence[int]) -> Sequence[int]:
        return unpack(history, self._codebooks)


class _RoutedRows:
    """Passes on the routed experts of each row once, though rows run again after a preemption."""

    def __init__(self, bytes_per_row: int) -> None:
        self._bytes_per_row = bytes_per_row
        self._taken_bytes, self._held = 0, bytearray()

    def add(self, outcome: Outcome, *, are_final: bool) -> RequestError | None:
        """Returns an error if rows are missing. Earlier rows are final once a token is sampled."""
        start = outcome.routed_from * self._bytes_per_row - self._taken_bytes
        if start > len(self._held):
            return GenerationFailed(f"no experts came for the rows before {outcome.routed_from}")
        if not are_final:
            del self._held[start:]
        self._held += outcome.routed_experts[len(self._held) - start :]
        return None

    def take(self) -> bytes:
        rows, self._held = bytes(self._held), bytearray()
        self._taken_bytes += len(rows)
        return rows


def _encoded(logprobs: Sequence[Logprobs]) -> list[bytes]:
    return [each.SerializeToString() for each in logprobs]


def _error_of(outcome: Outcome) -> RequestError:
    return (DeadEnd if outcome.dead_end else GenerationFailed)(outcome.error)
