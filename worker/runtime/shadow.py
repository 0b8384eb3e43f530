"""Runs a model's 4-bit shadow over the model's own caches, on every rank at once.

Invariant: it writes KV only from a slot's committed position on, where the verify that follows
overwrites it. It saves no recurrent state, and adds to the ring of inputs only as many rows as
fit beside those that the slot has yet to replay.
"""

from torch import Tensor

from paceline.proto.system.errors import WireError
from paceline.proto.wire_pb2 import ShadowPass, Span
from paceline.worker.model.decoder import Decoder
from paceline.worker.runtime.executor import Executor
from paceline.worker.runtime.graphs import Graphs
from paceline.worker.runtime.passes import Passes


class ShadowExecutor(Executor):
    """It shares the target's block tables."""

    def __init__(
        self,
        target: Executor,
        shadow: Decoder,
        graphs: Graphs | None = None,
        unpadded: Passes | None = None,
    ) -> None:
        super().__init__(shadow, graphs, unpadded=unpadded)
        self._target, self._index = target, 0
        self.tables, self.window_tables = target.tables, target.window_tables

    def most_passes(self, slot: int) -> int:
        return self.model.caches.most_pending_rows - self._target.accepted.get(slot, 0)

    def run(self, order: ShadowPass) -> Tensor:
        """On rank 0, a row of logits for each span."""
        self._target.update_tables(order.verify)
        for span in order.verify.spans:
            start = span.position - order.index
            is_next = start == self._target.positions.get(span.slot, start)
            if span.prefill or not is_next or order.index >= self.most_passes(span.slot):
                raise WireError(f"the shadow would overwrite what slot {span.slot} has committed")
        self._index = order.index
        return self.forward(order.verify)

    def _recurrence(self, span: Span) -> tuple[int, int]:
        return self._target.accepted.get(span.slot, 0) + self._index, 0
