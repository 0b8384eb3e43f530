"""Self-speculation: all the ranks run a 4-bit shadow of the model over the model's own caches.

Invariant: the shadow writes KV only from a slot's committed position on, where the verify that
follows overwrites it. It saves no recurrent state, and adds to the ring of inputs only as many rows
as fit beside those that the slot has yet to replay.
"""

import time
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from paceline.common.errors import WireError
from paceline.kernels.interface.noise import gumbel
from paceline.proto.wire_pb2 import Admission, HomePlan, Shape, Span, VerifyCommand
from paceline.worker.model.decoder import Decoder
from paceline.worker.runtime.executor import Executor, table_changes
from paceline.worker.runtime.model_drafter import DraftSpan, draft_key, draft_span, sample_drafts
from paceline.worker.runtime.passes import Graphs, Passes
from paceline.worker.speculation.drafters.drafter import DraftOrder, GoOn, Pace, Proposal
from paceline.worker.speculation.drafters.shared import SharedPasses

_RIVALS = 8  # A draft's runner-up is sought among so many of the likeliest tokens.
_ODDS_PER_LOGIT = 2.5  # of lead over it; only a first guess, as the controller learns the rest


class ShadowExecutor(Executor):
    """Runs the shadow's passes on one rank, with the target's block tables."""

    def __init__(
        self,
        target: Executor,
        shadow: Decoder,
        graphs: Graphs | None = None,
        unpadded: Passes | None = None,
    ) -> None:
        super().__init__(shadow, graphs, unpadded=unpadded, groups=target.groups)
        self._target, self._index = target, 0

    def most_passes(self, slot: int) -> int:
        return self.model.caches.most_pending_rows - self._target.accepted.get(slot, 0)

    def run(self, command: VerifyCommand, drafts: Tensor | None = None) -> Tensor:
        """No span is fed, as the host reads each draft before it asks for the next."""
        index = command.draft_pass
        self._target.update_tables(command)
        for span in command.spans:
            start = span.position - index
            is_next = start == self._target.positions.get(span.slot, start)
            if span.prefill or not is_next or index >= self.most_passes(span.slot):
                raise WireError(f"the shadow would overwrite what slot {span.slot} has committed")
        self._index = index
        return self.forward(command)

    def recurrence(self, span: Span) -> tuple[int, int]:
        return self._target.accepted.get(span.slot, 0) + self._index, 0


class ShadowDrafter:
    """Makes a home's drafts one at a time. A pass runs for as long as any home asks for one.

    It has nothing to catch up on, since it reads the target's caches.
    """

    pace = Pace.WATCHED

    def __init__(self, executor: ShadowExecutor, passes: SharedPasses) -> None:
        self._executor, self._passes = executor, passes
        self._admissions: dict[int, Admission] = {}
        self._plan = HomePlan()
        self.pass_seconds: float | None = None

    def begin(self, plan: HomePlan, *, forget: bool) -> None:
        self._plan = plan
        for slot in plan.releases:
            del self._admissions[slot]
        self._admissions |= {each.slot: each for each in plan.admissions}

    def join(self, shape: Shape) -> None:
        self._passes.join(shape)

    def room(self, order: DraftOrder) -> int:
        return min(order.limit, self._executor.most_passes(order.slot))

    def propose(self, orders: Sequence[DraftOrder], go_on: GoOn) -> list[Proposal]:
        made = {order.slot: Proposal() for order in orders}
        live = [
            draft_span(self._admissions[o.slot], len(o.tokens) - 1, o.tokens[-1:], o.limit)
            for o in orders
        ]
        index = 0
        while live:
            command = VerifyCommand() if index else table_changes(self._plan)
            for span in live:
                latest = (made[span.slot].tokens or span.tokens)[-1:]
                at = span.position + index
                command.spans.add(
                    slot=span.slot, position=at, width=1, tokens=latest, output_rows=1
                )
            shape = self._passes.agree(command)
            started = time.perf_counter()  # The step would have waited for the other homes anyway.
            logits = self._passes.run(command, shape, index)
            for span, (token, odds) in zip(live, self._sample(live, index, logits), strict=True):
                if token >= 0:
                    own = made[span.slot]
                    made[span.slot] = Proposal([*own.tokens, token], odds=[*own.odds, odds])
            if index == 0:  # Later passes have fewer sequences, and would make a pass seem cheap.
                self.pass_seconds = time.perf_counter() - started
            able = [span for span in live if index < len(made[span.slot].tokens) < span.count]
            chosen = go_on({span.slot: made[span.slot] for span in able}) if able else ()
            live, index = [span for span in able if span.slot in chosen], index + 1
        return list(made.values())

    def _sample(
        self, spans: Sequence[DraftSpan], index: int, logits: Tensor
    ) -> list[tuple[int, float]]:
        """Returns each span's draft, and odds that grow with its lead over the runner-up."""
        backend = self._executor.model.backend
        samples = sample_drafts(backend, logits, [(span, index) for span in spans])
        (rows,) = backend.upload([np.arange(len(spans), dtype=np.int32)])
        best = backend.logprobs(logits, rows, samples, min(_RIVALS, logits.shape[1]))
        drafts = []
        for span, token, rivals, scores in zip(
            spans, *backend.download([samples, *best]).get(), strict=True
        ):
            if span.temperature:
                noise = gumbel(draft_key(span, index), np.append(token, rivals))
                scores = scores + span.temperature * noise
            lead = scores[0] - scores[1:].max(where=rivals != token, initial=-np.inf)
            drafts.append((int(token), _ODDS_PER_LOGIT * float(lead)))
        return drafts
