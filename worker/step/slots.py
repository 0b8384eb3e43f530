"""Rank 0's view of the running sequences, and the spans that follow from it.

Takes a step's routed experts off the device, for the slots that asked for them.
"""

from collections.abc import Iterator, Sequence

from paceline.kernels.interface.backend import Backend
from paceline.proto.routed_experts import id_type
from paceline.proto.tokens import pack, unpack
from paceline.proto.wire_pb2 import Admission, Outcome, Span, VerifyCommand, Work
from paceline.worker.model.routed_experts import RoutingLog
from paceline.worker.sampling.rule import SampleOrder


class Slot:
    """A span that it returns lasts until its next, as filling one in costs less than making it."""

    def __init__(self, new: Admission) -> None:
        parameters = new.parameters
        self.number, self.epoch, self.home = new.slot, new.epoch, new.home
        self.max_drafts, self._codebooks = parameters.options.max_drafts, parameters.codebooks
        self.wants_routes = parameters.options.return_routed_experts
        self.tokens = list(pack(new.tokens, self._codebooks))
        self.position = new.cached_rows  # rows in the cache
        self.stuck = False  # its pick failed or its reply is complete, so it has no next token
        self._claimed, self._prompt_length = parameters.expected_tokens[:], parameters.prompt_length
        # The prompt's rows whose logprobs are wanted.
        self._unscored = range(new.scored_rows, parameters.prompt_length - 1)
        self._decode = Span(slot=new.slot, home=new.home, width=1, tokens=[0], output_rows=1)
        self._fed = Span(slot=new.slot, home=new.home, width=1, output_rows=1)
        self._one_pick = SampleOrder(new.slot)

    def extend(self, ids: Sequence[int]) -> int:
        """Returns how many positions that adds."""
        self.tokens += (new := pack(ids, self._codebooks) if self._codebooks else ids)
        if self._claimed and new:
            made = len(self.tokens) - self._prompt_length
            self.stuck = made == len(self._claimed) or new[-1] != self._claimed[made - 1]
        return len(new)

    def room(self, work: Work) -> int:
        return 0 if self.stuck else work.row_limit - self.position

    def prefill_span(self, work: Work) -> "SlotSpan":
        start, end = self.position, self.position + work.prefill_rows
        unscored = self._unscored
        scored = self.tokens[max(start, unscored.start) + 1 : min(end, unscored.stop) + 1]
        known, prompt = len(self.tokens), self._prompt_length
        claimed = self._claimed[known - prompt : max(end, known) - prompt]
        order = SampleOrder(self.number, scored, end >= known, claimed)
        span = self._span(min(end, known) - start, order)
        span.prefill = True
        for name in ("restore", "snapshot"):
            if work.HasField(name):
                setattr(span, name, getattr(work, name))
        return self, span, order, end - start

    def verify_span(self, drafts: Sequence[int] | None) -> "SlotSpan":
        if drafts or self._codebooks:
            order = SampleOrder(self.number, drafts=drafts or ())
            return self, self._span(1, order), order, 0
        span = self._decode
        span.position, span.tokens[0] = self.position, self.tokens[self.position]
        return self, span, self._one_pick, 0

    def fed_span(self) -> "SlotSpan":
        self._fed.position = self.position
        return self, self._fed, self._one_pick, 0

    def _span(self, known_rows: int, order: SampleOrder) -> Span:
        known = self.tokens[self.position : self.position + known_rows]
        return Span(
            slot=self.number,
            home=self.home,
            position=self.position,
            width=known_rows + len(order.drafts),
            tokens=[*unpack(known, self._codebooks), *order.drafts],
            output_rows=order.rows,
        )


SlotSpan = tuple[Slot, Span, SampleOrder, int]
"""A slot's part in a step. The number is its rows of prefill."""


class StepRoutedExperts:
    """Made right after the step's pass. It does not wait for the device until `add_to`."""

    def __init__(
        self, backend: Backend, log: RoutingLog, verify: VerifyCommand, spans: Sequence[SlotSpan]
    ) -> None:
        self._verify, self._type = verify, id_type(log.shape)
        self._wanted = [at for at, span in enumerate(spans) if span[0].wants_routes]
        rows = list(_rows_of_spans(verify)) if self._wanted else []
        # Copies, since a fed step's pass comes before these are read.
        copies = [log.rows[rows[at]].clone() for at in self._wanted]
        self._download = backend.download(copies) if copies else None

    def add_to(self, outcomes: Sequence[Outcome]) -> None:
        """Only of committed rows, which leaves out rejected drafts."""
        for at, rows in zip(
            self._wanted, self._download.get() if self._download else (), strict=True
        ):
            outcome = outcomes[at]
            outcome.routed_from = self._verify.spans[at].position
            outcome.routed_experts = rows[: outcome.committed_rows].astype(self._type).tobytes()


def _rows_of_spans(verify: VerifyCommand) -> Iterator[slice]:
    """Among the rows of all the ranks. With a bucket, each rank's are padded to it."""
    start = 0
    for span in verify.spans:
        start = max(start, span.home * verify.bucket)
        yield slice(start, start + span.width)
        start += span.width
