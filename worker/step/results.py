"""Puts what a home's spans gave into its result: arrays where they will do, or else outcomes."""

from collections.abc import Sequence

from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.proto.encoding import pack_ints
from paceline.proto.routed_experts import id_type
from paceline.proto.wire_pb2 import HomeResult, Outcome
from paceline.worker.model.routed_experts import RoutingLog
from paceline.worker.sampling.rule import Sampled
from paceline.worker.step.slots import SlotSpan


class PendingRoutedExperts:
    """The routed experts of the spans that want them, on their way from the device."""

    def __init__(self, backend: Backend, log: RoutingLog, spans: Sequence[SlotSpan]) -> None:
        self._id_type, self._indices = id_type(log.shape), dict[int, int]()
        self._positions: list[int] = []
        wanted, end = list[Tensor](), 0
        for span in spans:
            start, end = end, end + span.message.width
            if span.slot.wants_routed_experts:
                self._indices[span.slot.number] = len(wanted)
                self._positions.append(span.message.position)
                # They are copied, since a fed step's pass overwrites the log before they are read.
                wanted.append(log.rows[start:end].clone())
        self._download = backend.download(wanted)

    def add_to(self, outcomes: Sequence[Outcome]) -> None:
        """Adds the experts of the committed rows, which leaves out rejected drafts."""
        rows = self._download.get()
        for outcome in outcomes:
            if (index := self._indices.get(outcome.slot)) is not None:
                committed = rows[index][: outcome.committed_rows]
                outcome.routed_from = self._positions[index]
                outcome.routed_experts = committed.astype(self._id_type).tobytes()


def fill_result(
    result: HomeResult,
    spans: Sequence[SlotSpan],
    samples: Sequence[Sampled],
    committed_rows: Sequence[int],
) -> None:
    slots, widths, committed, tokens, logprobs = [], [], [], [], []
    for span, sampled, rows in zip(spans, samples, committed_rows, strict=True):
        slot = span.slot
        if span.prefill_rows or slot.needs_outcomes or sampled.error or sampled.complete:
            result.outcomes.append(_outcome(span, sampled, rows))
            continue
        slots.append(slot.number)
        widths.append(1 + span.drafted)
        committed.append(rows)
        tokens += sampled.tokens
        for each in sampled.logprobs:
            logprobs.append(each.SerializeToString())
    result.slots, result.widths = pack_ints(slots), pack_ints(widths)
    result.committed_rows, result.tokens = pack_ints(committed), pack_ints(tokens)
    result.logprobs.extend(logprobs)


def _outcome(span: SlotSpan, sampled: Sampled, committed_rows: int) -> Outcome:
    return Outcome(
        slot=span.slot.number,
        committed_rows=committed_rows,
        tokens=sampled.tokens,
        drafted=span.drafted,
        error=sampled.error,
        complete=sampled.complete,
        logprobs=sampled.logprobs,
        prompt_logprobs=sampled.prompt_logprobs,
        dead_end=sampled.dead_end,
        known_rows=sampled.known_rows,
    )
