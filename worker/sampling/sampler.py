"""The sampling rule for text. tests/support/sampling_oracle.py says the same, slowly.

Each slot's `SlotSampling` says what its rows need, the kernels run once for all the rows, and
each slot then says what it keeps of its samples.
"""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait

from torch import Tensor

from paceline.common.grammars import GrammarCompiler
from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.transfers import Download
from paceline.proto.control_pb2 import Model
from paceline.proto.wire_pb2 import Admission
from paceline.worker.sampling.checked import CheckedSampling
from paceline.worker.sampling.rows import Samples, ScoredRows, StepRows
from paceline.worker.sampling.rule import PendingSamples, Sampled, SampleOrder
from paceline.worker.sampling.slot_sampling import GrammarThreads, PendingRows, SlotSampling


class TextSampler:
    """Keeps each slot's sampling state, and samples all of a step's rows at once."""

    def __init__(self, backend: Backend, model: Model, grammars: GrammarCompiler) -> None:
        self._backend, self._model, self._threads = backend, model, GrammarThreads(grammars)
        self._slots: dict[int, SlotSampling] = {}

    def admit(self, admission: Admission) -> None:
        kind = CheckedSampling if admission.parameters.expected_tokens else SlotSampling
        self._slots[admission.slot] = kind(self._model, self._threads, admission)

    def release(self, slot: int) -> None:
        self._slots.pop(slot).cancel()

    def bars_feeding(self, slots: Sequence[int]) -> bool:
        return any(self._slots[slot].bars_feeding for slot in slots)

    def unready(self, slots: Sequence[int], patience: float) -> set[int]:
        jobs = {job: slot for slot in slots if (job := self._slots[slot].job)}
        if not jobs:
            return set()
        seconds = patience if len(jobs) == len(slots) else 0
        return {jobs[job] for job in wait(jobs, seconds, FIRST_COMPLETED).not_done}

    def forced_tokens(self, slot: int) -> Sequence[int]:
        return self._slots[slot].forced_tokens()

    def count_legal(self, slot: int, drafts: Sequence[int]) -> int:
        return self._slots[slot].count_legal(drafts)

    def launch(self, logits: Tensor, orders: Sequence[SampleOrder]) -> PendingSamples:
        backend = self._backend
        best = backend.argmax(logits)
        # Knowing the argmax saves work, but not enough to wait for a device that is still busy.
        early = backend.download([best])
        rows = StepRows(early.get()[0].tolist() if early.ready() else None)
        pending, firsts, first = [], [], 0
        for order in orders:
            pending.append(self._slots[order.slot].add_rows(order, first, rows))
            firsts.append(first)
            first += order.rows
        tokens = rows.sampled.sample(backend, logits, best)
        rows.scored.process(backend, logits, tokens, rows.sampled)
        download = backend.download([best, tokens, *rows.scored.score(backend, logits, tokens)])
        return _LaunchedSamples(tokens, download, rows.scored, pending, firsts)


class _LaunchedSamples:
    """A step's samples on their way from the device, with each order's rows and first row."""

    def __init__(
        self,
        tokens: Tensor,
        download: Download,
        scored: ScoredRows,
        pending: Sequence[PendingRows],
        firsts: Sequence[int],
    ) -> None:
        self.tokens, self._download, self._scored = tokens, download, scored
        self._pending, self._firsts = pending, firsts

    def ready(self) -> bool:
        return self._download.ready()

    def commit(self) -> list[Sampled]:
        best, tokens, *scores = self._download.get()
        samples = Samples(best.tolist(), tokens.tolist(), self._scored, scores)
        orders = zip(self._pending, self._firsts, strict=True)
        return [rows.commit(first, samples) for rows, first in orders]
