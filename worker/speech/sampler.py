"""The pick rule for speech, which has no drafts and no grammar.

Samples a row of codes for every sequence at once.

tests/support/speech_oracle.py says the same, slowly.

Invariant: `sample` reads no value on the host and its shapes follow from the batch's size alone,
so a CUDA graph can hold it. All that it remembers is in a pool indexed by slot.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.interface.backend import Backend, Sampling
from paceline.kernels.interface.noise import noise_keys, seed_key
from paceline.kernels.interface.transfers import Download
from paceline.proto.control_pb2 import Speech
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.proto.tokens import SpeechIds
from paceline.proto.wire_pb2 import Admission, Outcome
from paceline.worker.sampling.rule import PendingSamples, SampleOrder
from paceline.worker.sampling.sampler import NOT_FINITE

_GREEDY_TEMPERATURE = 1e-5
_NEVER = 2**62


class CodeSampler:
    def __init__(self, backend: Backend, ids: SpeechIds, slots: int) -> None:
        self._backend, self._ids = backend, ids
        self._codebooks = torch.arange(ids.codebooks, device=backend.device)
        # From an EOC's row to the last, which completes the frame before it.
        self._wind_down = max(ids.codebooks - 2, 0)
        # Rows made, how many there will be in all, the seed's key and top-k.
        self._states = torch.zeros(slots, 4, dtype=torch.int64, device=backend.device)
        self._shapes = torch.zeros(slots, 3, device=backend.device)

    def admit(self, slot: int, options: GenerateRequest, history: Sequence[Sequence[int]]) -> None:
        """Overwrites all of the slot's state with what its rows so far imply."""
        later = range(self._ids.codebooks, len(history))
        eoc = next((step for step in later if history[step][0] == self._ids.eoc), _NEVER)
        greedy = options.temperature <= _GREEDY_TEMPERATURE or options.top_k == 1
        end = min(eoc + 1 + self._wind_down, _NEVER)
        state = np.array([len(history), end, seed_key(options.seed), options.top_k], np.int64)
        shape = np.array([0 if greedy else options.temperature, options.top_p, 0], np.float32)
        self._states[slot], self._shapes[slot] = self._backend.upload([state, shape])

    def sample(self, logits: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `logits[batch, codebooks, codes]`: codes, their logprobs, and who is now done.

        A code is -1 if its sequence was done already, or its logits are not finite.
        """
        backend, ids, (batch, books, _) = self._backend, self._ids, logits.shape
        logits, states = logits.flatten(0, 1), self._states[slots]
        step, end, seed, top_k = states.unsqueeze(2).unbind(1)
        shapes = self._shapes[slots].repeat_interleave(books, 0, output_size=batch * books)
        keys = noise_keys(seed, step, self._codebooks).view(-1)
        top_k = top_k.int().expand(batch, books).contiguous().view(-1)
        picks = backend.sample(logits, Sampling(shapes, top_k, keys))
        temperatures = shapes[:, :1].masked_fill(shapes[:, :1] == 0, 1)
        every_row = torch.arange(len(picks), dtype=torch.int32, device=picks.device)
        _, logprobs = backend.logprobs(logits / temperatures, every_row, picks, 0)

        picks, was_done, delayed = picks.view(batch, books), step >= end, self._codebooks > step
        codes = picks.masked_fill(delayed, ids.boc).masked_fill(was_done, -1)
        logprobs = logprobs.view(batch, books).masked_fill(delayed | was_done, 0)
        ends_here = (end == _NEVER) & (step >= books) & (codes[:, :1] == ids.eoc)
        end = torch.where(ends_here, step + 1 + self._wind_down, end)
        step = step + ~was_done
        self._states[slots, :2] = torch.cat([step, end], 1)
        return codes, logprobs, (step >= end).view(-1).int()


class SpeechSampler:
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

    def launch(self, logits: Tensor, orders: Sequence[SampleOrder]) -> PendingSamples:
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
