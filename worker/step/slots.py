"""A home's view of each of its sequences, and the spans that follow from it.

`Slot` is an ordinary sequence of text. Other kinds subclass it, and are chosen once: by the model
at start-up, and by the request at admission. The step loop treats them all alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.proto.tokens import pack, unpack
from paceline.proto.wire_pb2 import Admission, Span, Work
from paceline.worker.sampling.rule import SampleOrder


@dataclass(slots=True)
class SlotSpan:
    """One slot's part in a step."""

    slot: "Slot"
    message: Span  # what the executor runs
    order: SampleOrder  # what is sampled from its logits
    prefill_rows: int = 0  # 0 for a verify
    drafted: int = 0


class Slot:
    """Keeps a sequence's tokens and its committed position.

    A span that it returns is valid only until its next one. Spans of one row are reused, as
    filling one in costs less than making it.
    """

    def __init__(self, admission: Admission) -> None:
        parameters = admission.parameters
        self.number = admission.slot
        self.max_drafts = parameters.options.max_drafts
        self.wants_routed_experts = parameters.options.return_routed_experts
        # Even a verify that went well has more to say than a result's arrays hold.
        self.needs_outcomes = self.wants_routed_experts
        self.tokens = list(self._tokens_of(admission.tokens))
        self.position = admission.cached_rows  # the rows that are in the cache
        self.row_limit = 0  # It may fill the positions below this one.
        self.stopped = False  # it failed, is complete or was released, so no token follows
        # These rows of the prompt still need their logprobs.
        self._unscored = range(admission.scored_rows, parameters.prompt_length - 1)
        self._decode, self._fed = self._one_row(tokens=[0]), self._one_row(tokens=[])

    def extend(self, ids: Sequence[int]) -> int:
        """Appends the tokens that these ids spell, and returns how many there are."""
        self.tokens += ids
        return len(ids)

    def stop(self) -> None:
        self.stopped = True

    def prefill_span(self, work: Work) -> SlotSpan:
        """Returns the next chunk, which samples only if it reaches the last known token."""
        start, end = self.position, self.position + work.prefill_rows
        known, unscored = len(self.tokens), self._unscored
        scored = self.tokens[max(start, unscored.start) + 1 : min(end, unscored.stop) + 1]
        order = SampleOrder(self.number, scored, end >= known, self._tokens_ahead(end))
        message = self._message(min(end, known) - start, order)
        message.prefill = True
        if work.HasField("restore"):
            message.restore = work.restore
        if work.HasField("snapshot"):
            message.snapshot = work.snapshot
        return SlotSpan(self, message, order, prefill_rows=work.prefill_rows)

    def verify_span(self, drafts: Sequence[int] | None) -> SlotSpan:
        """Returns the anchor and its drafts."""
        if drafts:
            return self._new_verify(drafts)
        message = self._decode.message
        message.position, message.tokens[0] = self.position, self.tokens[self.position]
        return self._decode

    def fed_span(self) -> SlotSpan:
        """Returns one row, whose token is still on the device."""
        self._fed.message.position = self.position
        return self._fed

    def _tokens_ahead(self, end: int) -> Sequence[int]:
        """Returns the tokens past the slot's own that a chunk ending at `end` runs on through."""
        return ()

    def _tokens_of(self, ids: Sequence[int]) -> Sequence[int]:
        return ids

    def _ids_of(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens

    def _one_row(self, tokens: Sequence[int]) -> SlotSpan:
        message = Span(slot=self.number, width=1, tokens=tokens, output_rows=1)
        return SlotSpan(self, message, SampleOrder(self.number))

    def _new_verify(self, drafts: Sequence[int]) -> SlotSpan:
        order = SampleOrder(self.number, drafts=drafts)
        return SlotSpan(self, self._message(1, order), order, drafted=len(drafts))

    def _message(self, own_rows: int, order: SampleOrder) -> Span:
        own = self.tokens[self.position : self.position + own_rows]
        return Span(
            slot=self.number,
            position=self.position,
            width=own_rows + len(order.drafts),
            tokens=[*self._ids_of(own), *order.drafts],
            output_rows=order.rows,
        )


class CheckedSlot(Slot):
    """A reply that is being checked. Its chunks run on through the expected tokens.

    It stops at the last expected token, or at the first sample that differs.
    """

    def __init__(self, admission: Admission) -> None:
        super().__init__(admission)
        self.needs_outcomes = True
        self._expected = admission.parameters.expected_tokens[:]
        self._prompt_length = admission.parameters.prompt_length

    def extend(self, ids: Sequence[int]) -> int:
        added = super().extend(ids)
        made = len(self.tokens) - self._prompt_length
        if added and (made == len(self._expected) or ids[-1] != self._expected[made - 1]):
            self.stop()
        return added

    def _tokens_ahead(self, end: int) -> Sequence[int]:
        known = len(self.tokens)
        return self._expected[known - self._prompt_length : max(end, known) - self._prompt_length]


class SpeechSlot(Slot):
    """A sequence whose every token is a row of ids, which its history packs into one integer."""

    def __init__(self, codebooks: int, admission: Admission) -> None:
        self._codebooks = codebooks
        super().__init__(admission)
        self.needs_outcomes = True

    def extend(self, ids: Sequence[int]) -> int:
        return super().extend(self._tokens_of(ids))

    def verify_span(self, drafts: Sequence[int] | None) -> SlotSpan:
        return self._new_verify(())

    def _tokens_of(self, ids: Sequence[int]) -> Sequence[int]:
        return pack(ids, self._codebooks)

    def _ids_of(self, tokens: Sequence[int]) -> Sequence[int]:
        return unpack(tokens, self._codebooks)


def open_text_slot(admission: Admission) -> Slot:
    """Returns the kind of slot that a text model's request needs."""
    return CheckedSlot(admission) if admission.parameters.expected_tokens else Slot(admission)
