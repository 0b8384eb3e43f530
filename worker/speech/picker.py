"""The pick rule for speech, which has no drafts and no grammar."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend
from paceline.kernels.interface.transfers import Download
from paceline.proto.control_pb2 import Speech
from paceline.proto.protocol.tokens import SpeechIds
from paceline.proto.wire_pb2 import Admission, Outcome
from paceline.worker.sampling.launched import NOT_FINITE
from paceline.worker.sampling.rule import PendingPicks, PickOrder
from paceline.worker.speech.sampler import CodeSampler


class SpeechPicker:
    """Picks a row of codes for each slot."""

    def __init__(self, backend: Backend, speech: Speech, slots: int) -> None:
        self._backend, ids = backend, SpeechIds(speech)
        self._ids, self._sampler = ids, CodeSampler(backend, ids, slots)
        firsts = ids.of_codes([[0] * ids.codebooks])
        self._first_ids = torch.tensor(firsts, dtype=torch.int32, device=backend.device)
        self._wants_logprobs: dict[int, bool] = {}

    def admit(self, admission: Admission) -> None:
        parameters, ids = admission.parameters, self._ids
        history = ids.rows_of(admission.tokens[parameters.prompt_length * ids.codebooks :])
        self._sampler.admit(admission.slot, parameters.options, history)
        self._wants_logprobs[admission.slot] = parameters.options.HasField("logprobs")

    def release(self, slot: int) -> None:
        del self._wants_logprobs[slot]

    def bars_feeding(self, slots: Sequence[int]) -> bool:
        return False

    def unready(self, slots: Sequence[int], patience: float) -> set[int]:
        return set()

    def forced_tokens(self, slot: int) -> Sequence[int]:
        return ()

    def count_legal(self, slot: int, drafts: Sequence[int]) -> int:
        return 0

    def launch(self, logits: Tensor, orders: Sequence[PickOrder]) -> PendingPicks:
        picking = [order.slot for order in orders if order.picks]
        (slots,) = self._backend.upload([np.array(picking, np.int64)])
        logits = logits.view(len(picking), self._ids.codebooks, self._ids.codes)
        codes, *rest = self._sampler.sample(logits, slots)
        ids = torch.where(codes < 0, codes, codes + self._first_ids)
        wanted = [self._wants_logprobs[order.slot] if order.picks else None for order in orders]
        return _Pending(ids, self._backend.download([ids, *rest]), wanted)


class _Pending:
    def __init__(self, ids: Tensor, download: Download, wanted: list[bool | None]) -> None:
        """For each order: whether it wants logprobs, or None if it picks nothing."""
        self.tokens, self._download, self._wanted = ids, download, wanted

    def ready(self) -> bool:
        return self._download.ready()

    def commit(self) -> list[Outcome]:
        rows = zip(*(each.tolist() for each in self._download.get()), strict=True)
        return [Outcome() if w is None else _outcome(w, *next(rows)) for w in self._wanted]


def _outcome(wants_logprobs: bool, ids: list[int], logprobs: list[float], done: int) -> Outcome:
    if min(ids) < 0:  # or it was done already, and this is an over-run
        return Outcome(error=NOT_FINITE)
    outcome = Outcome(tokens=ids, complete=bool(done))
    for logprob in logprobs if wants_logprobs else ():
        outcome.logprobs.add(logprob=logprob)
    return outcome
