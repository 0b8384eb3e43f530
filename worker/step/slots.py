"""Rank 0's view of the running sequences, and the spans that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.proto.protocol.tokens import pack, unpack
from paceline.proto.wire_pb2 import Admission, Span, Work
from paceline.worker.sampling.rule import PickOrder


@dataclass
class Slot:
    epoch: int
    home: int
    tokens: list[int]
    position: int  # rows in the cache
    max_drafts: int
    unscored: range  # the prompt's rows whose logprobs are wanted
    codebooks: int
    stuck: bool = False  # its pick failed or its reply is complete, so it has no next token

    @classmethod
    def admit(cls, new: Admission) -> "Slot":
        unscored = range(new.scored_rows, new.parameters.prompt_length - 1)
        drafts, codebooks = new.parameters.options.max_drafts, new.parameters.codebooks
        tokens = list(pack(new.tokens, codebooks))
        return cls(new.epoch, new.home, tokens, new.cached_rows, drafts, unscored, codebooks)

    def extend(self, ids: Sequence[int]) -> int:
        """Returns how many positions that adds."""
        self.tokens += (new := pack(ids, self.codebooks))
        return len(new)

    def room(self, work: Work) -> int:
        return 0 if self.stuck else work.row_limit - self.position

    def next_span(self, work: Work, drafts: Sequence[int]) -> tuple[Span, PickOrder]:
        start, end = self.position, self.position + (work.prefill_rows or 1)
        scored = self.tokens[max(start, self.unscored.start) + 1 : min(end, self.unscored.stop) + 1]
        order = PickOrder(work.slot, scored, end == len(self.tokens), drafts)
        span = Span(
            slot=work.slot,
            home=self.home,
            position=start,
            width=end - start + len(drafts),
            tokens=[*unpack(self.tokens[start:end], self.codebooks), *drafts],
            prefill=work.prefill_rows > 0,
            output_rows=order.rows,
        )
        for name in ("restore", "snapshot"):
            if work.HasField(name):
                setattr(span, name, getattr(work, name))
        return span, order

    def fed_span(self, work: Work) -> tuple[Span, PickOrder]:
        span = Span(slot=work.slot, home=self.home, position=self.position, width=1, output_rows=1)
        return span, PickOrder(work.slot)
