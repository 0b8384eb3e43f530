"""How many rows of a prompt one step takes. A chunk's size changes no token."""

from paceline.proto.control_pb2 import Limits
from paceline.router.scheduling.pacer import Pacer
from paceline.router.scheduling.sequence import Sequence

_TOKENS_TO_FLOW = 4
_FEWEST_ROWS = 16  # however long the context, as attention reads it once for all of them


class ChunkSizes:
    """Small beside streams, so that they flow; and never so large that a newcomer waits long."""

    def __init__(self, limits: Limits, paced: bool) -> None:
        self._sizes, self._step_rows, self._paced = (
            limits.chunks,
            limits.max_num_batched_tokens,
            paced,
        )
        self.pacer = Pacer()

    def for_all(self, prompts: list[Sequence], decoding: list[Sequence]) -> int:
        """The rows that `prompts`, in their order, share beside a row for each of `decoding`."""
        room = self._step_rows - len(decoding)
        if not (self._paced and prompts and decoding and self._should_pace(prompts, decoding)):
            return room
        least = self._at_context(self._sizes.least_rows, prompts[0])
        return min(room, self.pacer.prefill_rows(len(decoding), least))

    def for_long(self, sequence: Sequence) -> int:
        if not (self._paced and self._sizes.most_rows) or sequence.is_catching_up:
            return self._step_rows
        return min(self._at_context(self._sizes.most_rows, sequence), self._step_rows)

    def _should_pace(self, prompts: list[Sequence], decoding: list[Sequence]) -> bool:
        """Not while streams that a restart paused catch up, nor for a burst of short prompts."""
        ahead = [each for each in prompts if each.allocation] + prompts[:1]
        if any(sequence.is_catching_up for sequence in ahead):
            return False
        if any(len(sequence.tokens) > self._step_rows for sequence in ahead):
            return True
        return any(sequence.generated >= _TOKENS_TO_FLOW for sequence in decoding)

    def _at_context(self, rows: int, sequence: Sequence) -> int:
        """As many as take the same time, now that each also reads the prompt so far."""
        context = sequence.allocation.fewest if sequence.allocation else 0
        if doubling := self._sizes.doubling_context:
            return max(rows * doubling // (doubling + context), min(rows, _FEWEST_ROWS))
        return rows
